use relume_control::controller::{Controller, Now, Rules};
use relume_control::testing::{at, leak, restart, started};
use relume_protocol::config::Mode;
use relume_protocol::event::{Event, EventKind, JobRef, Origin, Outcome};
use relume_protocol::id::JobId;

use super::*;

struct Site(Controller, Metrics, Origin);

impl Site {
    fn new() -> Self {
        let mut site = Self(
            Controller::new("c".into(), Rules::of_mode(Mode::Auto), 1),
            Metrics::new(),
            Origin::new("o", 1),
        );
        leak().into_iter().for_each(|entry| site.take(entry.event));
        site
    }

    fn take(&mut self, event: Event) {
        let entry = self.2.stamp(event);
        self.0.restore(&entry).unwrap();
        lock(&self.1.tally).count(&entry.event);
    }

    fn status(&self, second: i64) -> Status {
        Status::of_site(&self.0, Now { time: at(second), ..Now::default() })
    }

    fn scrape(&self, second: i64, status: Option<Status>) -> String {
        self.1
            .render(&Scrape { now: at(second), is_ready: true, is_controller: status.is_some(), status })
            .unwrap()
    }
}

#[test]
fn a_scrape_is_as_small_as_before_after_100_000_short_jobs() {
    let mut site = Site::new();
    let run = |site: &mut Site, number: u64| {
        let about = JobRef { job: format!("job-{number}"), job_id: JobId::new(2, number << 16), attempt: 1 };
        let end = EventKind::JobFinished { outcome: Outcome::Failed, attempts: 2, detail: String::new() };
        for what in [started(None), EventKind::finished(restart(), Outcome::Succeeded, ""), end] {
            site.take(Event { time: at(100), what, about: Some(about.clone()) });
        }
    };
    let lines = |site: &Site, second| site.scrape(second, Some(site.status(second))).lines().count();
    run(&mut site, 0);
    let usual = lines(&site, 1001);
    (1..100_000).for_each(|number| run(&mut site, number));
    assert!((usual + 1..usual + 1100).contains(&lines(&site, 100)));
    assert_eq!(lines(&site, 1001), usual);
}

#[test]
fn jobs_past_the_cap_are_counted_and_those_with_most_at_risk_keep_their_series() {
    let (site, count) = (Site::new(), gauges::MAX_SERIES as u64 + 7);
    let mut status = site.status(60);
    let job = |number: u64| relume_control::status::JobStatus {
        job_id: JobId::new(2, number << 16),
        cpu_cores: Some(1.0),
        at_risk_core_seconds: Some(60.0 * number as f64),
        ..status.jobs[0].clone()
    };
    status.jobs = (0..count).map(job).collect();
    let text = site.scrape(60, Some(status));
    assert_eq!(text.matches("relume_job_cpu_cores{").count(), gauges::MAX_SERIES);
    assert!(text.contains("relume_jobs_without_series 7") && !text.contains('\u{1b}'));
    assert!(
        text.contains(JobId::new(2, 7 << 16).as_str()) && !text.contains(JobId::new(2, 6 << 16).as_str())
    );
}

#[test]
fn only_the_collector_that_speaks_for_the_site_reports_it() {
    let site = Site::new();
    let (speaker, other) = (site.scrape(60, Some(site.status(60))), site.scrape(60, None));
    for series in [
        "relume_work_saved_seconds_total 32",
        "relume_findings_total{kind=\"memory_leak\"} 1",
        "relume_jobs{",
    ] {
        assert!(speaker.contains(series) && !other.contains(series), "{series}");
    }
    assert!(other.contains("relume_controller 0"));
}
