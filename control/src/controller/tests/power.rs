//! The site's power budget.

use jiff::tz::TimeZone;
use relume_protocol::power::Budget;

use super::*;

impl Site {
    fn set_budget(&mut self, watts: f64) {
        self.controller.rules.power = Some(Budget::new(Some(watts), &[], TimeZone::UTC).unwrap());
    }

    /// Each job that runs draws 100 W.
    fn pass_drawing(&mut self, seconds: u32) -> String {
        self.during(seconds, |site| {
            let running = site.controller.cluster.active().filter(|job| job.is_running());
            let drawing =
                |job: &Job| Assessment { watts: Some(100.0), ..assessment(job.about.job_id.clone()) };
            site.others = running.map(drawing).collect();
            site.tick();
        })
    }

    fn with_budget(mode: Mode, watts: f64) -> Self {
        let mut site = Site::of_nodes(mode, 1);
        site.host("n1").slots = 8;
        site.host("n1").idle_watts = Some(50.0);
        site.set_budget(watts);
        site.pass(1);
        site
    }
}

#[test]
fn tasks_start_only_within_the_budget_and_the_first_is_measured_alone() {
    let mut site = Site::with_budget(Mode::Auto, 360.0);
    site.send(sweep("a", "1-8"), &[]);
    assert_eq!(site.running(), "a-1");
    site.pass_drawing(20);
    assert_eq!(site.running(), "a-1 a-2 a-3");
    assert_eq!(
        site.shown("a").note.unwrap(),
        "it waits for power: it should draw 100 W, and the budget has 10 W left"
    );
    site.end("a-1", Outcome::Succeeded);
    assert_eq!(site.running(), "a-2 a-3 a-4");
}

#[test]
fn when_the_budget_falls_the_least_urgent_preemptible_job_waits_as_the_mode_allows() {
    for (mode, expected) in [(Mode::Observe, "withheld:observe_mode"), (Mode::Auto, "migrate:giving_way")] {
        let mut site = Site::with_budget(mode, 400.0);
        for (name, priority, deadline_s) in [
            ("due", Priority::Low, Some(90_000)),
            ("lax", Priority::Low, None),
            ("fixed", Priority::Normal, None),
        ] {
            site.submit(name, 1, priority, deadline_s, 50_000);
            site.pass_drawing(2);
        }
        site.set_budget(300.0);
        assert_eq!(site.pass_drawing(4), "");
        assert_eq!(site.pass_drawing(10), expected);
        if mode == Mode::Auto {
            site.leave("lax", Departure::HandedOver);
            site.pass_drawing(400);
            assert_eq!(site.running(), "due fixed");
            site.set_budget(400.0);
            site.pass_drawing(2);
            assert_eq!(site.running(), "due fixed lax");
        }
    }
}

#[test]
fn without_a_figure_the_budget_holds_nothing_back_and_says_so() {
    let mut site = Site::with_budget(Mode::Auto, 1.0);
    site.host("n1").idle_watts = None;
    site.pass(1);
    site.send(sweep("a", "1-2"), &[]);
    assert_eq!(site.running(), "a-1 a-2");
    assert!(Status::of_site(&site.controller, site.now).notices().concat().contains("holds nothing back"));
}
