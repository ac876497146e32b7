//! A helper of a submitted job, as an agent starts it, and how its runner finds it: by its heartbeat in the store.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use relume_host::orphans;
use relume_host::process_tree::{ProcessTree, Writes};
use relume_host::roles::Roles;
use relume_protocol::command::FromAgent;
use relume_protocol::id::{self, JobId, NodeName};
use relume_store::fence::Fence;
use relume_store::{HelperBeat, Store, StoreError};

use super::heartbeat::{self, Assurance, BEAT_EVERY};
use super::placed::{Failure, Membership, PLACEMENT_VARIABLE, placement_mark};
use crate::applications::{AdaptedJob, Launch};
use crate::checkpoint::parts::Parts;
use crate::checkpoint::{PartAnswer, PartQuestion};
use crate::members::census;
use crate::members::helper::{Ending, Helper, Home};
use crate::members::links::{Reach, Whereabouts};
use crate::members::wire::Run;
use crate::socket::Address;
use crate::store_lease::StoreLease;

const STOPPED_AFTER: Duration = Duration::from_millis(2500);
/// With the placement, it marks the processes that one node's helper answers for. Several agents may share one host.
const HELPER_VARIABLE: &str = "RELUME_HELPER";

struct OnSite {
    adapted: AdaptedJob,
    job: JobId,
    placement: u32,
    node: NodeName,
    agent: Address,
    store: Arc<Store>,
    parts: Option<Parts>,
    /// For a node with its own disk: how its member starts, and from which checkpoint.
    own_launch: Mutex<Option<(Launch, Option<PathBuf>)>>,
    heard_by_site: Assurance,
    /// The runner reads the heartbeat too, once its link to this helper is silent.
    heard_by_runner: Assurance,
}

/// Kills what the job's earlier placements have on this node. This one has claimed the job.
pub(super) fn end_predecessors(job: &JobId, placement: u32) {
    let uid = rustix::process::geteuid().as_raw();
    for earlier in placement.saturating_sub(3).max(1)..placement {
        let _ = orphans::end(uid, PLACEMENT_VARIABLE, &placement_mark(job, earlier));
    }
}

impl Home for OnSite {
    fn marks(&self) -> Vec<(String, String)> {
        let placement = placement_mark(&self.job, self.placement);
        vec![(PLACEMENT_VARIABLE.into(), placement), (HELPER_VARIABLE.into(), self.node.to_string())]
    }

    fn agent(&self) -> Option<Address> {
        Some(self.agent.clone())
    }

    fn welcomed(&self) {
        end_predecessors(&self.job, self.placement);
    }

    fn hear_agent(&self, word: &FromAgent) -> bool {
        if *word == FromAgent::Heard {
            self.heard_by_site.renew();
        }
        *word == FromAgent::Evict { placement: self.placement }
    }

    fn hear_runner(&self) {
        self.heard_by_runner.renew();
    }

    fn answer_about_part(&self, question: PartQuestion, processes: &ProcessTree) -> PartAnswer {
        self.answer(question, processes).unwrap_or_else(|error| PartAnswer::Failed {
            is_damaged: matches!(error, StoreError::Damaged { .. }),
            cause: error.to_string(),
        })
    }

    fn adapt(&self, run: &mut Run) {
        if run.is_the_jobs
            && let Some((launch, checkpoint)) = crate::lock(&self.own_launch).as_ref()
        {
            run.words.clone_from(&launch.command);
            run.environment.extend(launch.variables.iter().cloned());
            run.environment.remove("RELUME_CHECKPOINT");
            run.environment.extend(
                checkpoint.iter().map(|path| ("RELUME_CHECKPOINT".into(), path.display().to_string())),
            );
        }
    }
}

impl OnSite {
    fn answer(&self, question: PartQuestion, processes: &ProcessTree) -> Result<PartAnswer, StoreError> {
        let parts =
            self.parts.as_ref().ok_or_else(|| StoreError::Local("the job has no checkpoints".into()))?;
        match question {
            PartQuestion::Find(save) => {
                let ranks = Roles::of(&census::living(processes)).ranks.len();
                parts.find(&save, Writes { ranks: Some(ranks), ..processes.writes() })
            }
            PartQuestion::Upload { part, name } => parts.upload(&self.store, part, name),
            PartQuestion::Restore(sets) => {
                let path = parts.restore(&self.store, &sets)?;
                let launch = self.adapted.launch(path.as_deref()).map_err(|it| StoreError::Local(it.0))?;
                *crate::lock(&self.own_launch) = Some((launch, path));
                Ok(PartAnswer::Restored)
            }
        }
    }
}

/// Serves the job's runner until the placement is over. `detach` is called once nothing more can keep it from starting.
pub(super) fn serve(
    (adapted, job, placement): (AdaptedJob, JobId, u32),
    Membership { node, host, key, .. }: Membership,
    (store, agent): (Store, Address),
    state: &Path,
    detach: impl FnOnce() -> Result<(), Failure>,
) -> Result<(), Failure> {
    let _ = rustix::thread::set_name(c"relume-helper");
    let (store, folder) = (Arc::new(store), adapted.job.folder.clone());
    let own = state.join("members").join(node.as_str());
    let parts = adapted.job.checkpoint.as_ref().map(|spec| Parts::new(spec, &folder, &own, placement));
    let own_launch = Mutex::default();
    let home = OnSite {
        adapted,
        job,
        placement,
        node: node.clone(),
        agent,
        store: store.clone(),
        parts,
        own_launch,
        heard_by_site: Assurance::default(),
        heard_by_runner: Assurance::default(),
    };
    let assurances = vec![home.heard_by_site.clone(), home.heard_by_runner.clone()];
    let mut helper = Helper::start(home, node.clone(), key, Some((folder, own.join("commands"))))?;
    let address = if host.contains(':') {
        format!("[{host}]:{}", helper.port)
    } else {
        format!("{host}:{}", helper.port)
    };
    let beating = store.clone();
    let beat = move |count| {
        beating.beat_as_helper(placement, &node, &HelperBeat { count, address: address.clone() })
    };
    // The count of a helper that is started again differs from that of the one before.
    let first = id::random() >> 1;
    beat(first)?;
    detach()?;
    heartbeat::start(first + 1, assurances, beat);
    let mut looked_at = Instant::now();
    let ending = helper.serve(|_, _| {
        if looked_at.elapsed() < BEAT_EVERY {
            return false;
        }
        looked_at = Instant::now();
        let log = Fence::open(store.log(), None, 0);
        log.is_ok_and(|log| log.state().placement > placement || log.state().outcome.is_some())
    });
    if matches!(ending, Ending::Abandoned) {
        helper.end_processes();
    }
    Ok(())
}

/// The runner's view of its helpers' heartbeats.
pub(crate) struct Heartbeats {
    lease: Arc<StoreLease>,
    /// Each one's count, with when that was first read and when last.
    seen: Mutex<HashMap<NodeName, (u64, Instant, Instant)>>,
}

impl Heartbeats {
    pub fn new(lease: Arc<StoreLease>) -> Self {
        Self { lease, seen: Mutex::default() }
    }

    fn read(&self, node: &NodeName) -> Option<HelperBeat> {
        self.lease.store.helper_beat(self.lease.placement, node).ok()?
    }
}

impl Whereabouts for Heartbeats {
    fn address(&self, node: &NodeName) -> Option<String> {
        Some(self.read(node)?.address)
    }

    fn reach(&self, node: &NodeName, known: Reach) -> Reach {
        let Some(HelperBeat { count, .. }) = self.read(node) else { return known };
        let (mut seen, now) = (crate::lock(&self.seen), Instant::now());
        let before = seen.get(node).copied().filter(|(_, _, read_at)| now - *read_at < 2 * STOPPED_AFTER);
        let since = before.filter(|it| it.0 == count).map_or(now, |it| it.1);
        seen.insert(node.clone(), (count, since, now));
        match before {
            _ if now - since >= STOPPED_AFTER => Reach::Down,
            Some((earlier, ..)) if earlier != count => Reach::Unhelped,
            _ => known,
        }
    }
}
