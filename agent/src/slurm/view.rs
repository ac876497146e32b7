//! What `scontrol show` prints, and what that means for a job.

use std::time::Duration;

/// The value of the first `KEY=VALUE`, unless that is Slurm's word for none.
pub fn value<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    let found = record.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    found.filter(|value| !["", "(null)", "None", "Unknown"].contains(value))
}

/// What has become of a job's allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// With the time left and the whole limit, if there is one.
    Runs(Option<(Duration, Duration)>),
    /// Another job gets its nodes after this long, and Slurm does not bring it back.
    Preempted(Duration),
    /// It is in the queue again, by whoever's doing.
    Requeued,
    /// It was cancelled, or may have been.
    Ended,
}

/// The record of `scontrol show job`, with times in seconds since 1970.
pub struct JobView(String);

impl JobView {
    /// The first line holds the job's name, which may read like any field.
    pub fn new(printed: &str) -> Option<Self> {
        let view = Self(printed.split_once("JobId=")?.1.split_once('\n')?.1.to_owned());
        view.text("JobState").is_some().then_some(view)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        value(&self.0, key)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.text(key)?.parse().ok()
    }

    /// `restarts` is the count at which this allocation began. `grace` gives the partition's `GraceTime`.
    pub fn fate(&self, restarts: u64, now: u64, grace: impl FnOnce() -> Option<u64>) -> Fate {
        let state = self.text("JobState").unwrap_or_default();
        let (end, preempted) = (self.number("EndTime"), self.number("PreemptTime"));
        let until_end = |from: u64| Some(Duration::from_secs(end?.saturating_sub(from)));
        let runs =
            ["RUNNING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED", "SUSPENDED"].contains(&state);
        if self.number("Restarts") > Some(restarts) || state == "PENDING" || state.starts_with("REQUEUE") {
            return Fate::Requeued;
        }
        match preempted {
            // A gang-scheduled job is only suspended, and keeps its end.
            Some(_) if runs && self.number("SuspendTime").is_none() => {
                Fate::Preempted(until_end(now).unwrap_or_default())
            }
            _ if runs => {
                let limit = self.number("StartTime").and_then(until_end);
                Fate::Runs(until_end(now).zip(limit).filter(|_| self.text("TimeLimit") != Some("UNLIMITED")))
            }
            // A job that ends within its grace time was cancelled.
            Some(at) => match (until_end(at).map(|lasted| lasted.as_secs()), grace()) {
                (Some(..=2), Some(0)) => Fate::Preempted(Duration::ZERO),
                (Some(lasted), Some(grace @ 1..)) if lasted >= grace => Fate::Preempted(Duration::ZERO),
                _ => Fate::Ended,
            },
            None => Fate::Ended,
        }
    }
}

/// The id of each step that was started from `host`, with the pid of its `srun`.
pub fn steps_from<'a>(printed: &'a str, host: &'a str) -> impl Iterator<Item = (&'a str, u32)> {
    let short = |name: &'a str| name.split('.').next();
    printed.split("\n\n").filter_map(move |record| {
        let (from, pid) =
            value(record.lines().find(|line| line.trim_start().starts_with("SrunHost"))?, "SrunHost:Pid")?
                .rsplit_once(':')?;
        let pid = pid.parse().ok().filter(|&pid| pid > 0 && short(from) == short(host))?;
        Some((value(record, "StepId")?, pid))
    })
}

/// Whether a node in this state, as `sinfo` prints it, takes no jobs.
pub fn is_closed(state: &str) -> bool {
    ["down", "drain", "fail", "inval"].iter().any(|word| state.starts_with(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fate(fields: &str, grace: u64) -> Fate {
        let printed = format!(
            "JobId=7 JobName=a JobState=PENDING\n   {fields}\n   Restarts=1 StartTime=1000 PreemptTime=None\n"
        );
        JobView::new(&printed).unwrap().fate(1, 1010, || Some(grace))
    }

    #[test]
    fn preemption_and_a_cancel_are_told_apart() {
        let seconds = Duration::from_secs;
        for (fields, grace, expected) in [
            ("JobState=RUNNING EndTime=1060", 0, Fate::Runs(Some((seconds(50), seconds(60))))),
            ("JobState=RUNNING EndTime=Unknown", 0, Fate::Runs(None)),
            ("JobState=RUNNING TimeLimit=UNLIMITED EndTime=31537000", 0, Fate::Runs(None)),
            ("JobState=COMPLETING EndTime=1009", 0, Fate::Ended),
            ("JobState=COMPLETING Restarts=2 EndTime=Unknown", 0, Fate::Requeued),
            ("JobState=RUNNING PreemptTime=1005 EndTime=1065", 60, Fate::Preempted(seconds(55))),
            ("JobState=COMPLETING PreemptTime=1009 EndTime=1009", 0, Fate::Preempted(seconds(0))),
            ("JobState=COMPLETING PreemptTime=940 EndTime=1009", 60, Fate::Preempted(seconds(0))),
            ("JobState=COMPLETING PreemptTime=1000 EndTime=1009", 60, Fate::Ended),
            // The grace time of a QOS, which the partition does not show.
            ("JobState=COMPLETING PreemptTime=1000 EndTime=1009", 0, Fate::Ended),
        ] {
            assert_eq!(fate(fields, grace), expected, "{fields}");
        }
    }

    #[test]
    fn only_steps_from_this_host_are_listed() {
        let printed = "StepId=7.batch UserId=0\n   SrunHost:Pid=(null):0\n\nStepId=7.0 Name=SrunHost:Pid=n1:1\n   SrunHost:Pid=n1:17\n\n\
                       StepId=7.1 UserId=0\n   SrunHost:Pid=login:18\n\n";
        assert_eq!(steps_from(printed, "n1.cluster").collect::<Vec<_>>(), [("7.0", 17)]);
    }
}
