//! The end of a Slurm allocation.

use super::*;

impl Run {
    fn batch(limit_seconds: u64, batch: Batch) -> Self {
        let mut run = Self::start(
            &format!("{SAVES}interval = 'never'"),
            false,
            None,
            Some(Batch { may_requeue: true, ..batch }),
        );
        let limit = Duration::from_secs(limit_seconds);
        run.feed(Input::Slurm(Fate::Runs(Some((limit, limit)))));
        run
    }

    /// The second at which something next happens, and what.
    fn next(&mut self) -> (u64, String) {
        let story = (0..100_000).find_map(|_| {
            self.wait(1, CALM);
            Some(self.story()).filter(|story| !story.is_empty())
        });
        (self.now.as_secs(), story.unwrap_or_default())
    }
}

#[test]
fn the_save_comes_ahead_of_the_limit_by_what_saves_have_cost() {
    for (limit, save, expected) in [(60, None, 35), (60, Some(1), 42), (86_400, Some(600), 84_420)] {
        let mut run =
            Run::batch(limit, Batch { save_time: save.map(Duration::from_secs), ..Batch::default() });
        assert_eq!(run.next(), (expected, "begin:time_limit request".into()));
        run.feed(Input::Checkpointed);
        run.end(Exit::Signal(SIGTERM), Some(5));
        run.wait(1, CALM);
        run.feed(Input::Requeued(Ok(())));
        assert_eq!(run.story(), "signal:15 requeue action:succeeded requeued:0 exit:75");
    }
}

#[test]
fn allocations_that_leave_no_checkpoint_do_not_go_on_for_ever() {
    for (futile, expected) in [(2, "requeue"), (3, "job:failed")] {
        let mut run = Run::batch(60, Batch { futile, ..Batch::default() });
        while !run.next().1.contains("signal:15") {}
        run.end(Exit::Signal(SIGTERM), None);
        run.wait(1, CALM);
        let story = run.story();
        assert!(story.contains(expected) && !story.contains("spawn"), "{story}");
    }
}

#[test]
fn a_term_leads_to_a_requeue_only_if_slurm_says_that_it_was_a_preemption() {
    for (fate, expected) in [
        (Fate::Ended, "job:cancelled exit:143"),
        (Fate::Requeued, "requeued:0 exit:75"),
        (Fate::Preempted(Duration::ZERO), "begin:preempted requeue"),
    ] {
        let mut run = Run::batch(3600, Batch::default());
        run.feed(Input::Slurm(fate));
        run.feed(Input::Signalled { signal: SIGTERM, reached_job: true });
        run.end(Exit::Signal(SIGTERM), Some(5));
        run.wait(1, CALM);
        assert_eq!(run.story(), expected, "{fate:?}");
    }
}

#[test]
fn a_job_that_cannot_be_requeued_goes_on_where_it_is() {
    let mut run = Run::batch(3600, Batch::default());
    let action = run.life.own_restart(Reason::Drain, String::new());
    let action = Action {
        action: ActionKind::Migrate,
        actor: Actor::Controller,
        save_within_ms: Some(9000),
        exclude: Some(action.node.clone()),
        ..action
    };
    let order = || Input::Order { action: action.clone(), attempt: 1, recorded: true };
    run.feed(Input::Vetted(Some("it has no other node".into())));
    run.feed(order());
    assert_eq!(run.story(), "withheld:no_free_node");

    run.feed(order());
    run.feed(Input::Checkpointed);
    run.end(Exit::Signal(SIGTERM), Some(5));
    run.wait(1, CALM);
    run.feed(Input::Requeued(Err("Slurm is down".into())));
    assert_eq!(run.story(), "request signal:15 requeue action:failed spawn:s.5");
}
