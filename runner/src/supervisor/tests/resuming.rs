//! What follows from the check of a resume, and from an exit short of the end.

use super::*;

fn restarted(settings: &str) -> Run {
    let mut run = Run::new(&format!("{SAVES}interval = 'never'\n{settings}"), false);
    run.verdict = None;
    run.end(KILLED, Some(5));
    assert_eq!(run.story(), "kill begin:crash spawn:s.5");
    run
}

#[test]
fn a_restart_succeeds_only_once_its_resume_has_been_seen() {
    for (verdict, story) in
        [(ResumeVerdict::Resumed, "action:succeeded"), (ResumeVerdict::Unknown, "action:unknown")]
    {
        let mut run = restarted("");
        run.wait(100, Observation { has_moved: true, ..CALM });
        assert_eq!(run.story(), "");
        run.feed(Input::ResumeChecked(verdict, String::new()));
        assert_eq!(run.story(), story);
    }
    let mut run = restarted("");
    run.wait(600, CALM);
    assert_eq!(run.story(), "action:unknown");
}

#[test]
fn an_attempt_that_began_again_is_killed_and_fails_the_job_unless_it_may_continue() {
    let mut run = restarted("");
    run.feed(Input::ResumeChecked(ResumeVerdict::Ignored, String::new()));
    run.end(KILLED, Some(5));
    assert_eq!(run.story(), "action:failed kill kill job:failed exit:1");

    let mut run = restarted("if_ignored = 'continue'");
    run.feed(Input::ResumeChecked(ResumeVerdict::Ignored, String::new()));
    run.end(Exit::SUCCESS, Some(5));
    assert_eq!(run.story(), "action:failed job:succeeded exit:0");
}

#[test]
fn a_job_that_exits_zero_short_of_its_end_goes_on_while_it_gets_further() {
    let stop_short = |run: &mut Run, step| {
        run.feed(Input::Exited(Exit::SUCCESS));
        run.feed(Input::Emptied {
            step: None,
            has_moved: true,
            checked: None,
            shortfall: Some("it is short".into()),
        });
        run.choose(Some(step));
        run.story()
    };
    let mut run = Run::new(&format!("max_restarts = 1\n{SAVES}"), false);
    for step in [1, 2, 3, 3] {
        assert_eq!(
            stop_short(&mut run, step),
            format!("begin:stopped_to_save spawn:s.{step} action:succeeded")
        );
    }
    assert_eq!(stop_short(&mut run, 3), "withheld:budget_spent job:failed exit:1");
    assert_eq!(stop_short(&mut Run::new(SAVES, true), 1), "job:cancelled exit:0");
}

#[test]
fn a_save_with_a_lower_step_is_progress_too() {
    let mut run = Run::new(&format!("max_restarts = 1\n{SAVES}"), false);
    for step in [1000, 100, 200, 300] {
        run.end(KILLED, Some(step));
        assert!(run.story().contains("spawn"), "{step}");
    }
}
