//! A set of task indices, written as Slurm writes them: `1-100,200`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const MAX_TASKS: usize = 100_000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Indices {
    /// The last index of each unbroken run, by its first.
    runs: BTreeMap<u32, u32>,
    count: usize,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum IndicesError {
    #[error("{0:?} is not a range of tasks; write 1-100, 0-90:10 or 1,5,9")]
    Malformed(String),
    #[error("a sweep has at most {MAX_TASKS} tasks")]
    TooMany,
}

impl Indices {
    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    fn run_of(&self, index: u32) -> Option<(u32, u32)> {
        let (&first, &last) = self.runs.range(..=index).next_back()?;
        (index <= last).then_some((first, last))
    }

    pub fn contains(&self, index: u32) -> bool {
        self.run_of(index).is_some()
    }

    pub fn insert(&mut self, index: u32) {
        if self.contains(index) {
            return;
        }
        let first = index.checked_sub(1).and_then(|below| self.run_of(below)).map_or(index, |run| run.0);
        let last = index.checked_add(1).and_then(|above| self.runs.remove(&above)).unwrap_or(index);
        self.runs.insert(first, last);
        self.count += 1;
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, index: u32) -> bool {
        let Some((first, last)) = self.run_of(index) else { return false };
        self.runs.remove(&first);
        if first < index {
            self.runs.insert(first, index - 1);
        }
        if index < last {
            self.runs.insert(index + 1, last);
        }
        self.count -= 1;
        true
    }

    /// In rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + Clone {
        self.runs.iter().flat_map(|(&first, &last)| first..=last)
    }

    /// Each run as it is written, such as `7` or `1-5`.
    pub fn written_runs(&self) -> impl Iterator<Item = String> {
        self.runs
            .iter()
            .map(|(first, last)| if first == last { first.to_string() } else { format!("{first}-{last}") })
    }
}

impl FromIterator<u32> for Indices {
    fn from_iter<I: IntoIterator<Item = u32>>(indices: I) -> Self {
        let mut all = Self::default();
        indices.into_iter().for_each(|index| all.insert(index));
        all
    }
}

impl FromStr for Indices {
    type Err = IndicesError;

    fn from_str(text: &str) -> Result<Self, IndicesError> {
        let (mut all, mut named) = (Self::default(), 0);
        for range in text.split(',').filter(|range| !range.trim().is_empty()) {
            let malformed = || IndicesError::Malformed(range.trim().into());
            let number = |text: &str| text.trim().parse::<u32>().map_err(|_| malformed());
            let (span, step) = range.split_once(':').unwrap_or((range, "1"));
            let (first, last) = span.split_once(['-', '–']).unwrap_or((span, span));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?);
            if first > last || step == 0 {
                return Err(malformed());
            }
            named += ((last - first) / step) as usize + 1;
            if named > MAX_TASKS {
                return Err(IndicesError::TooMany);
            }
            (first..=last).step_by(step as usize).for_each(|index| all.insert(index));
        }
        Ok(all)
    }
}

impl TryFrom<String> for Indices {
    type Error = IndicesError;

    fn try_from(text: String) -> Result<Self, IndicesError> {
        text.parse()
    }
}

impl fmt::Display for Indices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&Vec::from_iter(self.written_runs()).join(","))
    }
}

impl utoipa::PartialSchema for Indices {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        String::schema()
    }
}

impl utoipa::ToSchema for Indices {}

impl From<Indices> for String {
    fn from(indices: Indices) -> Self {
        indices.to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn ranges_are_read_as_slurm_reads_them() {
        for (text, expected) in
            [("1-3", "1-3"), ("0-20:10", "0,10,20"), (" 5, 1-4 ,9,", "1-5,9"), ("4294967295", "4294967295")]
        {
            assert_eq!(text.parse::<Indices>().unwrap().to_string(), expected);
        }
        for text in ["3-1", "-1", "1-5:0", "a", "1..5"] {
            assert_eq!(text.parse::<Indices>(), Err(IndicesError::Malformed(text.into())));
        }
        assert_eq!("0-4294967295".parse::<Indices>(), Err(IndicesError::TooMany));
    }

    proptest::proptest! {
        #[test]
        fn it_holds_what_a_plain_set_holds(changes in proptest::collection::vec((0..20u32, proptest::bool::ANY), 0..80)) {
            let (mut indices, mut plain) = (Indices::default(), BTreeSet::new());
            for (index, is_added) in changes {
                if is_added {
                    indices.insert(index);
                    plain.insert(index);
                } else {
                    assert_eq!(indices.remove(index), plain.remove(&index));
                }
            }
            assert_eq!((BTreeSet::from_iter(indices.iter()), indices.len()), (plain.clone(), plain.len()));
            assert_eq!(indices.to_string().parse(), Ok(indices));
        }
    }
}
