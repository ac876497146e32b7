//! Whether a path is named after one job's arguments, and not after another's.

use std::collections::HashSet;
use std::path::Path;

/// A number after one of these counts the job's progress, or its runs.
const COUNTING_WORDS: [&str; 4] = ["epoch", "step", "iter", "version"];

/// The words by which a job may name its files.
#[derive(Clone, Debug, Default)]
pub struct JobNames {
    pub name: String,
    /// Empty if it is not known.
    pub command: Vec<String>,
}

/// The text before and after each occurrence of `word` in the path, less its extension.
fn around(path: &Path, word: &str) -> Vec<(String, String)> {
    let path = path.with_extension("").to_string_lossy().into_owned();
    path.match_indices(word)
        .map(|(at, _)| (path[..at].to_owned(), path[at + word.len()..].to_owned()))
        .collect()
}

impl JobNames {
    /// Each argument's value, with the name of its flag or key.
    fn values(&self) -> impl Iterator<Item = (&str, &str)> {
        self.command.windows(2).map(|pair| {
            let flag = if pair[0].starts_with('-') { pair[0].as_str() } else { "" };
            let (key, value) = pair[1].split_once('=').unwrap_or((flag, &pair[1]));
            (key.trim_start_matches('-'), value)
        })
    }

    fn words(&self) -> HashSet<&str> {
        let parts = self.values().flat_map(|(_, value)| value.split(['=', '/']));
        parts.chain([self.name.as_str()]).filter(|word| word.contains(char::is_alphabetic)).collect()
    }

    /// Whether the path has a word of this job's that `other` does not share.
    pub fn distinguish(&self, path: &Path, other: &Self) -> bool {
        let stands_alone = |(before, after): &(String, String)| {
            !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric)
        };
        self.words().difference(&other.words()).any(|word| around(path, word).iter().any(stands_alone))
    }

    /// The same for a number, as in `--seed 1` and `seed1/ckpt_200.pt`. This is weaker: numbers agree by chance.
    pub fn distinguish_by_number(&self, path: &Path, other: &Self) -> bool {
        let is_digit = |c: char| c.is_ascii_digit();
        let mut numbers = self.values().filter(|(_, value)| value.parse::<f64>().is_ok());
        numbers.any(|(key, number)| {
            let is_label = |(before, after): &(String, String)| {
                let word = before.trim_end_matches(['_', '-', '.', '=']).to_lowercase();
                let is_last_of_name = !after.contains(is_digit) && !after.contains('/');
                !before.ends_with(is_digit)
                    && !after.starts_with(is_digit)
                    && !COUNTING_WORDS.iter().any(|counting| word.trim_end_matches('s').ends_with(counting))
                    && (!is_last_of_name || (!key.is_empty() && word.ends_with(key)))
            };
            !other.values().any(|theirs| theirs == (key, number)) && around(path, number).iter().any(is_label)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(arguments: &str) -> JobNames {
        let command = format!("python train.py {arguments}").split(' ').map(String::from).collect();
        JobNames { name: "train".into(), command }
    }

    #[test]
    fn a_word_tells_jobs_apart_if_only_one_has_it_as_a_value() {
        let distinguishes = |ours, path: &str| job(ours).distinguish(Path::new(path), &job("--with sgd"));
        assert!(distinguishes("--with adam", "ckpt_adam_200.pt"));
        assert!(distinguishes("out=runs/a", "a/ckpt_200.pt"));
        assert!(!distinguishes("--with adam", "ckpt_adamw_200.pt"));
        assert!(!distinguishes("model=big", "model_200.pt"));
        assert!(!distinguishes("--with adam", "train_200.pt"));
    }

    #[test]
    fn a_number_tells_jobs_apart_unless_it_counts_their_progress() {
        let distinguishes =
            |path: &str| job("--seed 1").distinguish_by_number(Path::new(path), &job("--seed 2"));
        for path in ["seed1/ckpt_200.pt", "runs/1/last.ckpt", "ckpt_1_200.pt", "ckpt_seed1.pt"] {
            assert!(distinguishes(path), "{path}");
        }
        for path in ["seed2/ckpt_1.pt", "seed11/ckpt_5.pt", "version_1/last.ckpt", "epoch=1-step=20.ckpt"] {
            assert!(!distinguishes(path), "{path}");
        }
    }
}
