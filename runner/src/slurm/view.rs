//! What `scontrol show` prints.

use std::time::Duration;

/// The value of the first `KEY=VALUE`, unless that is Slurm's word for none.
pub fn value<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    let found = record.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='));
    found.filter(|value| !["", "(null)", "None", "Unknown"].contains(value))
}

/// One record of `scontrol show job`, with times in seconds since 1970.
pub struct JobView {
    /// The ids, which stand before the job's name. That name may read like any field.
    head: String,
    body: String,
}

impl JobView {
    /// The record of the job with this number, and then those of its other components, if it is heterogeneous.
    /// An array's last task has the number of the array, for which Slurm prints all of its tasks.
    pub fn components(printed: &str, number: u32) -> Option<Vec<Self>> {
        let mut views: Vec<Self> = printed.split("\n\n").filter_map(Self::new).collect();
        let own = views.remove(views.iter().position(|view| view.job_number() == Some(number))?);
        views.retain(|view| value(&view.head, "HetJobId").and_then(|id| id.parse().ok()) == Some(number));
        views.insert(0, own);
        Some(views)
    }

    fn new(record: &str) -> Option<Self> {
        let (first_line, body) = record[record.find("JobId=")?..].split_once('\n')?;
        let head = first_line.split(" JobName=").next()?;
        let view = Self { head: head.to_owned(), body: body.to_owned() };
        view.text("JobState").is_some().then_some(view)
    }

    pub fn job_number(&self) -> Option<u32> {
        value(&self.head, "JobId")?.parse().ok()
    }

    /// Its index, if it is a task of an array.
    pub fn task(&self) -> Option<u32> {
        value(&self.head, "ArrayTaskId")?.parse().ok()
    }

    /// What Slurm's commands take for this job and no other task of its array.
    pub fn id(&self) -> String {
        match value(&self.head, "ArrayJobId").zip(self.task()) {
            Some((array, task)) => format!("{array}_{task}"),
            None => value(&self.head, "JobId").unwrap_or_default().to_owned(),
        }
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        value(&self.body, key)
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.text(key)?.parse().ok()
    }

    /// `None` if it has no limit. Slurm prints `[DAYS-]HH:MM:SS`.
    pub fn time_limit(&self) -> Option<Duration> {
        let parts = self.text("TimeLimit")?.rsplit([':', '-']).zip([1, 60, 3600, 86_400]);
        let seconds = parts.map(|(count, unit)| Some(count.parse::<u64>().ok()? * unit));
        seconds.sum::<Option<u64>>().map(Duration::from_secs)
    }

    pub fn is_preemptible(&self) -> bool {
        self.text("PreemptEligibleTime").is_some()
    }
}

/// The value in the line `KEY = VALUE` of `scontrol show config`, without its unit.
pub fn setting<'a>(printed: &'a str, key: &str) -> Option<&'a str> {
    let mut settings = printed.lines().filter_map(|line| line.split_once('='));
    settings.find(|(name, _)| name.trim() == key)?.1.split_whitespace().next()
}

/// The id of each step of `job` that was started from `host`, with the pid of its `srun`.
pub fn steps_from<'a>(printed: &'a str, job: &'a str, host: &'a str) -> impl Iterator<Item = (&'a str, u32)> {
    let short = |name: &'a str| name.split('.').next();
    printed.split("\n\n").filter_map(move |record| {
        let (from, pid) =
            value(record.lines().find(|line| line.trim_start().starts_with("SrunHost"))?, "SrunHost:Pid")?
                .rsplit_once(':')?;
        let pid = pid.parse().ok().filter(|&pid| pid > 0 && short(from) == short(host))?;
        // `scancel` takes no part of a heterogeneous step, such as `7.0+1`, by itself.
        let step = value(record, "StepId")?.split('+').next()?;
        (step.split_once('.')?.0 == job).then_some((step, pid))
    })
}

/// Whether a node in this state, as `sinfo` prints it, takes no jobs.
pub fn is_closed(state: &str) -> bool {
    ["down", "drain", "fail", "inval"].iter().any(|word| state.starts_with(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(records: &[&str], number: u32) -> Vec<String> {
        let printed: String = records.iter().map(|head| format!("{head}\n   JobState=RUNNING\n\n")).collect();
        JobView::components(&printed, number).unwrap_or_default().iter().map(JobView::id).collect()
    }

    #[test]
    fn a_job_is_its_own_record_and_its_components_but_no_other_task_of_its_array() {
        let array =
            ["JobId=8 ArrayJobId=7 ArrayTaskId=1 JobName=a", "JobId=7 ArrayJobId=7 ArrayTaskId=2 JobName=a"];
        assert_eq!(ids(&array, 7), ["7_2"]);
        assert_eq!(ids(&array, 8), ["7_1"]);
        assert!(ids(&array, 9).is_empty());
        let parts =
            ["JobId=7 HetJobId=7 HetJobOffset=0 JobName=a", "JobId=8 HetJobId=7 HetJobOffset=1 JobName=a"];
        assert_eq!(ids(&parts, 7), ["7", "8"]);
        assert_eq!(ids(&["JobId=7 JobName=a ArrayJobId=3 ArrayTaskId=1"], 7), ["7"]);
    }

    #[test]
    fn only_this_jobs_steps_from_this_host_are_listed() {
        let printed = "StepId=7_2.batch UserId=0\n   SrunHost:Pid=(null):0\n\n\
                       StepId=7_2.0 Name=SrunHost:Pid=n1:1\n   SrunHost:Pid=n1:17\n\n\
                       StepId=7_2.1 UserId=0\n   SrunHost:Pid=login:18\n\n\
                       StepId=7_2.2+1 UserId=0\n   SrunHost:Pid=n1:19\n\n\
                       StepId=7_1.0 UserId=0\n   SrunHost:Pid=n1:20\n\n";
        let steps: Vec<_> = steps_from(printed, "7_2", "n1.cluster").collect();
        assert_eq!(steps, [("7_2.0", 17), ("7_2.2", 19)]);
    }

    #[test]
    fn a_setting_is_read_without_its_unit() {
        let printed =
            "Configuration data as of 5\nKillOnBadExit           = 0\nKillWait                = 30 sec\n";
        assert_eq!([setting(printed, "KillWait"), setting(printed, "Kill")], [Some("30"), None]);
    }
}
