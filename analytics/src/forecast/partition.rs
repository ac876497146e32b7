//! The jobs that have some traits in common.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::{Submitted, Traits};

pub const LEVELS: usize = 5;
pub const KIND: usize = 0;
pub const PROGRAM: usize = 2;
pub const USER: usize = 3;
/// How many runtimes each level keeps.
const DEPTHS: [usize; LEVELS] = [32, 12, 12, 12, 8];

/// The level, and the traits that count there.
pub type Key = (u8, [u64; 5]);

pub fn keys(&Traits { user, program, queue, processors, request_s }: &Traits) -> [Key; LEVELS] {
    let (request, processors) = (request_s.map_or(0, f64::to_bits), processors.into());
    [
        (0, [user, program, request, processors, queue]),
        (1, [user, 0, request, 0, 0]),
        (2, [user, program, 0, processors, 0]),
        (3, [user, 0, 0, 0, 0]),
        (4, [0, 0, request, 0, queue]),
    ]
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ended {
    pub job: Submitted,
    pub time: f64,
    /// A logarithm.
    pub runtime: f32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Partition {
    /// The latest first.
    pub ended: VecDeque<Ended>,
    /// In the order of their starts, and with the time of that.
    pub running: BTreeMap<u64, (f64, Submitted)>,
    submissions: u64,
    pub last_submission: f64,
}

impl Partition {
    /// Returns the submission's number, and the time of the one before.
    pub fn submit(&mut self, now: f64) -> (u64, f64) {
        self.submissions += 1;
        (self.submissions, std::mem::replace(&mut self.last_submission, now))
    }

    pub fn is_one_off(&self) -> bool {
        self.submissions <= 1
    }

    pub fn stop(&mut self, start: u64) {
        self.running.remove(&start);
        // An emptied map keeps a node of over a kilobyte, and most partitions never have another job.
        if self.running.is_empty() {
            self.running = BTreeMap::new();
        }
    }

    pub fn push(&mut self, level: usize, ended: Ended) {
        self.ended.truncate(DEPTHS[level] - 1);
        self.ended.reserve_exact(1);
        self.ended.push_front(ended);
    }
}

/// JSON has only text as keys.
pub mod as_pairs {
    use std::collections::HashMap;

    use serde::{Deserialize, Deserializer, Serializer};

    use super::{Key, Partition};

    pub fn serialize<S: Serializer>(partitions: &HashMap<Key, Partition>, to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(partitions)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<HashMap<Key, Partition>, D::Error> {
        Vec::<(Key, Partition)>::deserialize(from).map(HashMap::from_iter)
    }
}
