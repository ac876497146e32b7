//! What Slurm's records of a job mean for its allocation.
//!
//! While Slurm ends a job it shows the state `COMPLETING`, and not why. `PreemptTime` is set when a grace time begins,
//! and again when it runs out. So a job was preempted if that time equals its end, unless the grace time cannot have
//! run out yet: then it was cancelled in the very second in which that began.

use std::time::Duration;

use super::view::JobView;
use crate::supervisor::Fate;

/// What is taken to be left of a grace time that has run out or is unknown, while Slurm still lets the job run.
const SHORTEST_GRACE: Duration = Duration::from_secs(5);

/// What the earlier records of one allocation have shown. Times are in seconds since 1970.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The job's requeues before this allocation.
    pub restarts: u64,
    /// When the job was last seen running, and not preempted.
    undisturbed_at: u64,
    /// The end of a grace time that was seen to run.
    grace_end: Option<u64>,
}

impl History {
    pub fn new(restarts: u64) -> Self {
        Self { restarts, ..Self::default() }
    }

    /// `grace` is the job's grace time in seconds, if that is known.
    pub fn fate(&mut self, view: &JobView, now: u64, grace: Option<u64>) -> Fate {
        let state = view.text("JobState").unwrap_or_default();
        let restarts = view.number("Restarts").unwrap_or(self.restarts);
        if restarts > self.restarts || state == "PENDING" || state.starts_with("REQUEUE") {
            return Fate::Requeued;
        }
        // The count in the environment may be that of the job which submitted this one.
        self.restarts = restarts;
        match state {
            "SUSPENDED" => Fate::Suspended,
            "RUNNING" | "CONFIGURING" | "RESIZING" | "SIGNALING" | "STOPPED" => {
                self.running(view, now, grace)
            }
            "PREEMPTED" => Fate::Preempted(Duration::ZERO),
            _ if state == "TIMEOUT" || view.text("Reason") == Some("TimeLimit") => Fate::TimedOut,
            "COMPLETING" if self.has_grace_run_out(view, grace) => Fate::Preempted(Duration::ZERO),
            _ => Fate::Ended,
        }
    }

    fn running(&mut self, view: &JobView, now: u64, grace: Option<u64>) -> Fate {
        let until = |end: u64| Duration::from_secs(end.saturating_sub(now));
        // `SuspendTime` is that of the last resumption. A preemption before it was served by the suspension.
        match view.number("PreemptTime").filter(|&at| Some(at) >= view.number("SuspendTime")) {
            Some(at) => {
                // Slurm shows no end for a job without a time limit.
                self.grace_end = view.number("EndTime").or(grace.map(|grace| at + grace));
                Fate::Preempted(self.grace_end.map(until).unwrap_or_default().max(SHORTEST_GRACE))
            }
            None => {
                if view.number("PreemptTime").is_none() {
                    self.undisturbed_at = now;
                }
                Fate::Runs(view.number("EndTime").map(until).zip(view.time_limit()))
            }
        }
    }

    fn has_grace_run_out(&self, view: &JobView, grace: Option<u64>) -> bool {
        let Some((preempted, end)) = view.number("PreemptTime").zip(view.number("EndTime")) else {
            return false;
        };
        let undisturbed_at = self.undisturbed_at.max(view.number("StartTime").unwrap_or(0));
        let earliest_end = self.grace_end.or(grace.filter(|&it| it > 0).map(|grace| undisturbed_at + grace));
        // Slurm reads its clock anew for each of these times.
        end <= preempted + 1 && earliest_end.is_none_or(|earliest| end + 1 >= earliest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OVER: Fate = Fate::Preempted(Duration::ZERO);

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    /// The fate after the last of these records, each with the time at which it is read.
    fn fate(records: &[(u64, &str)], grace: Option<u64>) -> Fate {
        let mut history = History::new(1);
        let fates = records.iter().map(|(now, fields)| {
            let printed = format!(
                "JobId=7 JobName=a JobState=PENDING\n   {fields}\n   Restarts=1 StartTime=1000 TimeLimit=01:00:00\n"
            );
            history.fate(&JobView::components(&printed, 7).unwrap()[0], *now, grace)
        });
        *fates.collect::<Vec<_>>().last().unwrap()
    }

    #[test]
    fn one_record_tells_how_long_a_job_has_or_why_it_ends() {
        for (fields, expected) in [
            ("JobState=RUNNING EndTime=4600", Fate::Runs(Some((seconds(2600), seconds(3600))))),
            (
                "JobState=RUNNING TimeLimit=1-00:01:00 EndTime=4600",
                Fate::Runs(Some((seconds(2600), seconds(86_460)))),
            ),
            ("JobState=RUNNING TimeLimit=UNLIMITED EndTime=Unknown", Fate::Runs(None)),
            ("JobState=COMPLETING EndTime=1999 PreemptTime=None", Fate::Ended),
            ("JobState=COMPLETING Reason=TimeLimit EndTime=1999", Fate::TimedOut),
            ("JobState=COMPLETING Restarts=2 EndTime=Unknown", Fate::Requeued),
            ("JobState=RUNNING PreemptTime=1995 EndTime=2055", Fate::Preempted(seconds(55))),
            (
                "JobState=RUNNING PreemptTime=1995 TimeLimit=UNLIMITED EndTime=Unknown",
                Fate::Preempted(seconds(55)),
            ),
            ("JobState=RUNNING PreemptTime=1930 EndTime=1990", Fate::Preempted(SHORTEST_GRACE)),
            ("JobState=CANCELLED PreemptTime=1999 EndTime=1999", Fate::Ended),
        ] {
            assert_eq!(fate(&[(2000, fields)], Some(60)), expected, "{fields}");
        }
    }

    #[test]
    fn a_grace_time_that_runs_out_is_told_from_a_cancel_within_it() {
        let undisturbed = (1990, "JobState=RUNNING EndTime=4600");
        let in_grace = (2000, "JobState=RUNNING PreemptTime=2000 EndTime=2060");
        let ended_at_once = (2001, "JobState=COMPLETING PreemptTime=2000 EndTime=2000");
        let ended_halfway = (2031, "JobState=COMPLETING PreemptTime=2000 EndTime=2030");
        let ran_out = (2075, "JobState=COMPLETING PreemptTime=2074 EndTime=2074");
        // Slurm may take half a minute to notice that the time is over.
        let cancelled_after_it = (2075, "JobState=COMPLETING PreemptTime=2000 EndTime=2074");
        for (earlier, grace) in [(undisturbed, Some(60)), (in_grace, Some(60)), (in_grace, None)] {
            assert_eq!(fate(&[earlier, ran_out], grace), OVER);
            for cancelled in [ended_at_once, ended_halfway, cancelled_after_it] {
                assert_eq!(fate(&[earlier, cancelled], grace), Fate::Ended, "{earlier:?} {cancelled:?}");
            }
        }
        assert_eq!(fate(&[undisturbed, ended_at_once], Some(0)), OVER);
        assert_eq!(fate(&[undisturbed, ran_out], None), OVER);
        assert_eq!(fate(&[undisturbed, ended_halfway], None), Fate::Ended);
    }

    #[test]
    fn a_suspension_moves_the_end_and_hides_no_later_preemption() {
        for (fields, expected) in [
            ("JobState=SUSPENDED SuspendTime=1500 EndTime=4600", Fate::Suspended),
            (
                "JobState=RUNNING SuspendTime=1900 EndTime=5000",
                Fate::Runs(Some((seconds(3000), seconds(3600)))),
            ),
            ("JobState=RUNNING SuspendTime=1990 PreemptTime=1990 EndTime=2050", Fate::Preempted(seconds(50))),
            // A gang-scheduled job is preempted by a suspension.
            (
                "JobState=RUNNING SuspendTime=1900 PreemptTime=1500 EndTime=4600",
                Fate::Runs(Some((seconds(2600), seconds(3600)))),
            ),
        ] {
            assert_eq!(fate(&[(2000, fields)], Some(60)), expected, "{fields}");
        }
    }

    #[test]
    fn an_inherited_count_of_restarts_hides_no_requeue() {
        let records = [(1001, "JobState=RUNNING Restarts=0"), (1100, "JobState=COMPLETING Restarts=1")];
        assert_eq!(fate(&records, None), Fate::Requeued);
    }
}
