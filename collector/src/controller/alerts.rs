//! From alerts to actions, through the same guards as findings.

use std::collections::HashSet;
use std::time::Duration;

use relume_protocol::event::{Action, ActionKind, JobRef, Reason};
use relume_protocol::id::AlertId;

use super::Controller;
use crate::roster::Firing;

/// Nothing need tell us that an alert has stopped firing, so after this long only an operator's approval starts its action.
const WEIGHED_FOR: Duration = Duration::from_secs(600);

/// No id has a space in it, so such a cause is known for an alert's.
pub(super) fn cause(alert: &AlertId, job_or_node: &str) -> String {
    format!("{alert} {job_or_node}")
}

impl Controller {
    pub(super) fn tend_alerts(&mut self) {
        let approved = self.roster.approvals.values().filter(|it| it.is_granted == Some(true));
        let approved: Vec<_> = approved.filter_map(|it| it.action.alert.as_ref()).collect();
        let is_due =
            |it: &&Firing| self.now.is_within(WEIGHED_FOR, it.received) || approved.contains(&&it.alert.id);
        let due: Vec<_> = self.roster.alerts.pending.values().filter(is_due).cloned().collect();
        let ids: HashSet<_> = due.iter().map(|it| it.alert.id.as_str()).collect();
        self.term
            .handled
            .retain(|(cause, _), _| cause.split_once(' ').is_none_or(|(alert, _)| ids.contains(alert)));
        for firing in &due {
            firing.jobs.iter().for_each(|about| self.answer_for_job(firing, about));
        }
        // One at a time, and after the roster shows the last, so that the cap on drained nodes sees each.
        for firing in due.iter().filter(|it| it.alert.action == ActionKind::Drain) {
            let is_open = self.roster.nodes.get(&firing.alert.node).is_some_and(|node| node.drain.is_none());
            if is_open && self.unread.is_none() {
                let action = self.called_for(firing);
                self.decide(&cause(&firing.alert.id, firing.alert.node.as_str()), None, action, None);
            }
        }
    }

    fn called_for(&mut self, Firing { alert, .. }: &Firing) -> Action {
        let detail = format!("the alert {} fires", alert.name);
        Action {
            alert: Some(alert.id.clone()),
            ..self.new_action(alert.action, alert.node.clone(), Reason::Alert, detail)
        }
    }

    fn answer_for_job(&mut self, firing: &Firing, was: &JobRef) {
        let (node, id) = (&firing.alert.node, &was.job_id);
        let Some(job) = self.roster.jobs.get(id) else { return };
        let is_meant =
            job.node.as_ref() == Some(node) && (firing.is_of_node || job.about.attempt == was.attempt);
        let is_late = !self.now.is_within(WEIGHED_FOR, firing.received);
        let is_approved = || {
            self.roster
                .approvals
                .values()
                .any(|it| it.is_granted == Some(true) && it.event.about.as_ref() == Some(&job.about))
        };
        // A runner of the first release knows no such reason.
        let is_ready = job.is_running
            && job.allows.by_hand
            && !self.is_busy(&job.about)
            && self.sight.expiry(self.now.monotonic, node).is_some();
        if !is_meant || !is_ready || (is_late && !is_approved()) {
            return;
        }
        let is_move = firing.alert.action == ActionKind::Migrate;
        let (about, exclude) = (job.about.clone(), job.exclusion(node).filter(|_| is_move));
        let to = is_move.then(|| self.choose_node(job, |it| it != node)).flatten();
        let action =
            Action { save_within_ms: Some(self.save_within_ms(id)), to, exclude, ..self.called_for(firing) };
        self.decide(&cause(&firing.alert.id, id.as_str()), Some(about), action, None);
    }
}
