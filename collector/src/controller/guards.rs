//! Reasons to withhold an action. A guard is one function and one line in [`GUARDS`].

use relume_analytics::diagnoser::{Assessment, Harm, Symptom};
use relume_protocol::config::Mode;
use relume_protocol::event::{ActionKind, Allows, Reason};
use relume_protocol::units::span;

use super::policy::Proposal;

/// Contention is not worth a save if the job waits less than this share of its time.
const HARMFUL_WAIT: f64 = 0.2;
/// A job's end counts as before its limit only with this margin.
const END_MARGIN: f64 = 1.25;

pub struct Case<'a> {
    pub proposal: &'a Proposal,
    pub symptom: &'a Symptom,
    pub job: &'a Assessment,
    pub allows: Allows,
    pub mode: Mode,
}

type Objection = Option<(Reason, String)>;

/// The mode comes last, so that what it withholds is what would otherwise have been done.
const GUARDS: [fn(&Case) -> Objection; 3] = [pays, is_declared, mode];

pub fn objection(case: &Case) -> Objection {
    GUARDS.iter().find_map(|guard| guard(case))
}

fn pays(case: &Case) -> Objection {
    match (case.symptom.harm, case.job.time_to_end) {
        (Harm::NearingLimit { time_left, .. }, Some(to_end)) if to_end.mul_f64(END_MARGIN) < time_left => {
            Some((
                Reason::EndsBeforeLimit,
                format!("it ends in {}, and has memory for {}", span(to_end), span(time_left)),
            ))
        }
        (Harm::Waiting { share }, _) if share < HARMFUL_WAIT => {
            Some((Reason::NotWorthIt, format!("{}, which is not worth a save", case.proposal.detail)))
        }
        _ => None,
    }
}

fn is_declared(case: &Case) -> Objection {
    let (reason, detail) = match (case.proposal.action, case.proposal.save_within) {
        (ActionKind::Checkpoint, _) if !case.allows.checkpoint => {
            (Reason::NoRequest, "the job cannot be asked to save and carry on")
        }
        (ActionKind::Restart, Some(_)) if !case.allows.resume => {
            (Reason::NoCheckpoint, "the job has no checkpoints, so a restart would lose all its work")
        }
        (ActionKind::Restart, None) if !case.allows.restart => {
            (Reason::NotRestartable, "the job's settings allow no restart")
        }
        _ => return None,
    };
    Some((reason, detail.to_owned()))
}

fn mode(case: &Case) -> Objection {
    let (reason, why) = match case.mode {
        _ if !case.allows.actions => (Reason::ObserveMode, "the job runs under --observe"),
        Mode::Observe => (Reason::ObserveMode, "the site only observes"),
        Mode::Approve => (Reason::ApprovalRequired, "the site leaves actions to an operator"),
        Mode::Auto => return None,
    };
    Some((reason, format!("{}, but {why}", case.proposal.detail)))
}
