//! Files that users bring: job logs, failures and models.

use relume_analytics::features::{Row, View};
use relume_analytics::forecast::Forecaster;
use relume_analytics::model::Model;
use relume_analytics::recording::{self, JobLog};

use super::{Parser, sample, with_files};

/// A job's times are in order, and each gets a forecast within its bound.
pub const JOB_LOGS: Parser = Parser {
    name: "job_logs",
    seeds: || {
        let swf = "; MaxProcs: 8\n1 0 10 100 4 -1 -1 8 600 -1 1 7 1 3 1 -1 -1 -1\n2 500 20 30 2 -1 -1 2 -1 -1 5 7 1 3 1 -1 -1 -1\n";
        let sacct = "JobID|User|JobName|Timelimit|Submit|Start|End|Elapsed|NCPUS|State\n\
            7_1|ada|melt|1-00:00:00|2026-01-01T00:00:00|2026-01-01T00:00:10|2026-01-01T01:00:10|01:00:00|2K|COMPLETED\n\
            8|ada|a|b|30|1767300000|1767300010|Unknown|09:30|4|RUNNING\n";
        vec![swf.into(), sacct.into()]
    },
    check: |bytes| {
        let Ok(JobLog { jobs, .. }) =
            with_files(&[("log", bytes)], |folder| JobLog::read(&folder.join("log"), str::to_owned))
        else {
            return false;
        };
        assert!(jobs.iter().all(|job| [Some(job.submit), job.start, job.end].iter().flatten().is_sorted()));
        let forecasts = Forecaster::default().replay(&jobs);
        assert_eq!(forecasts.len(), jobs.len());
        assert!(
            forecasts
                .iter()
                .all(|it| 0.0 < it.expected_s && it.expected_s <= it.upper_s && it.upper_s.is_finite())
        );
        true
    },
};

pub const FAILURES: Parser = Parser {
    name: "failures",
    seeds: || {
        vec!["Failures\ntime;node;repaired\n2026-01-02T00:00:00Z;a;\n1767225600;b;31.01.2026 10:00\n".into()]
    },
    check: |bytes| {
        let Ok(failures) = with_files(&[("csv", bytes)], |folder| recording::failures(&folder.join("csv")))
        else {
            return false;
        };
        assert!(
            failures.is_sorted_by_key(|it| it.time) && failures[0].time < failures[failures.len() - 1].time
        );
        assert!(failures.iter().all(|it| it.repaired.is_none_or(|repaired| repaired >= it.time)));
        true
    },
};

/// A model that loads gives a score from 0 to 1, in finite time. One of format 1 has no checksum to hide behind.
pub const MODEL: Parser = Parser {
    name: "model",
    seeds: || vec![sample("tests/formats/model-1.json")],
    check: |bytes| {
        let Ok(model) = with_files(&[("json", bytes)], |folder| Model::load(&folder.join("json"))) else {
            return false;
        };
        for (&view, value) in
            View::ALL.iter().flat_map(|view| [-9.0, 0.5, 9.0, f64::NAN].map(|value| (view, value)))
        {
            let row = Row {
                view,
                values: vec![value; view.features().len()],
                span: 1,
                is_new: true,
                is_possible: true,
            };
            assert!(model.score(&row).is_none_or(|score| (0.0..=1.0).contains(&score)));
        }
        true
    },
};
