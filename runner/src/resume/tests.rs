use super::*;
use ResumeVerdict::{Ignored, Resumed, Unknown};

/// A job that prints every step from 1, and saved at step 100.
const COUNTING: StepHistory =
    StepHistory { start: Some([1, 2]), start_epoch: None, at_save: Some(100), has_fallen: false };

fn seen(is_read: bool, steps: &[u64]) -> Evidence {
    let mut trail = Trail::default();
    steps.iter().for_each(|&step| trail.see(step));
    Evidence { opened: Some(Opened { is_read, is_overwritten: false }), trail, ..Evidence::default() }
}

fn verdict(evidence: &Evidence, history: &StepHistory) -> Option<ResumeVerdict> {
    judge(evidence, history).map(|(verdict, _)| verdict)
}

#[test]
fn it_takes_an_unopened_checkpoint_and_the_steps_of_a_start_to_be_ignored() {
    for (is_read, steps, expected) in [
        (true, &[101, 102][..], Some(Resumed)),
        (false, &[101, 102], Some(Resumed)),
        (true, &[1, 2], Some(Unknown)),
        (false, &[1, 2], Some(Ignored)),
        (false, &[1], None),
        (false, &[], None),
        // A line that names the checkpoint, and then the truth.
        (false, &[100, 1, 2], Some(Ignored)),
        // A progress bar shows 0 before it skips ahead.
        (false, &[0, 101], Some(Resumed)),
        // It has fallen back to an early checkpoint.
        (false, &[11, 12], Some(Resumed)),
    ] {
        assert_eq!(verdict(&seen(is_read, steps), &COUNTING), expected, "{is_read} {steps:?}");
    }
    assert_eq!(verdict(&Evidence { opened: None, ..seen(false, &[1, 2]) }, &COUNTING), Some(Unknown));
}

#[test]
fn a_count_that_starts_over_in_each_epoch_proves_nothing() {
    let cyclic = StepHistory { has_fallen: true, ..COUNTING };
    assert_eq!(verdict(&seen(false, &[1, 2]), &cyclic), Some(Unknown));
    assert_eq!(verdict(&seen(true, &[1, 2]), &cyclic), Some(Resumed));

    let saving = |first_save| Evidence { checkpoint_step: Some(7), first_save, ..seen(false, &[1, 2]) };
    assert_eq!(verdict(&saving(None), &cyclic), None);
    assert_eq!(verdict(&saving(Some(Some(1))), &cyclic), Some(Ignored));
    assert_eq!(verdict(&saving(Some(Some(8))), &cyclic), Some(Unknown));

    let mut in_next_epoch = seen(false, &[1, 2]);
    in_next_epoch.trail.first_epoch = Some(1);
    assert_eq!(verdict(&in_next_epoch, &StepHistory { start_epoch: Some(0), ..COUNTING }), Some(Resumed));
}

#[test]
fn a_checkpoint_from_before_the_first_run_is_judged_by_its_own_step() {
    let given = |steps| Evidence { checkpoint_step: Some(5000), ..seen(false, steps) };
    let none = StepHistory::default();
    assert_eq!(verdict(&given(&[100, 200]), &none), Some(Ignored));
    assert_eq!(verdict(&given(&[0, 50]), &none), Some(Ignored));
    assert_eq!(verdict(&given(&[5100, 5200]), &none), Some(Resumed));
    assert_eq!(verdict(&given(&[0, 5001]), &none), None);
}

#[test]
fn a_job_whose_output_is_held_back_gives_itself_away_by_its_first_save() {
    let saving =
        |is_read, step| Evidence { checkpoint_step: Some(900), first_save: Some(step), ..seen(is_read, &[]) };
    assert_eq!(verdict(&saving(false, Some(100)), &COUNTING), Some(Ignored));
    assert_eq!(verdict(&saving(true, Some(1000)), &COUNTING), Some(Resumed));
    assert_eq!(verdict(&saving(false, Some(1000)), &COUNTING), Some(Unknown));
    assert_eq!(verdict(&saving(false, None), &COUNTING), Some(Unknown));
}

#[test]
fn a_job_without_steps_has_resumed_if_it_opens_its_checkpoint_and_lives() {
    let none = StepHistory::default();
    let opened = |seconds, has_succeeded| Evidence {
        since_opened: Duration::from_secs(seconds),
        has_succeeded,
        ..seen(true, &[])
    };
    assert_eq!(verdict(&opened(0, None), &none), None);
    assert_eq!(verdict(&opened(2, None), &none), Some(Resumed));
    assert_eq!(verdict(&opened(0, Some(true)), &none), Some(Resumed));
    assert_eq!(verdict(&opened(0, Some(false)), &none), Some(Unknown));
    assert_eq!(verdict(&Evidence { has_succeeded: Some(true), ..seen(false, &[]) }, &none), Some(Unknown));
}
