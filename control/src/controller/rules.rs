//! The settings that a controller decides by.

use relume_protocol::config::{Guards, Mode, ModeRule, Modes, UserLimits};
use relume_protocol::event::ActionKind;
use relume_protocol::power::Budget;

use crate::cluster::Job;

#[derive(Clone, Debug)]
pub struct Rules {
    pub mode: Mode,
    pub modes: Modes,
    /// Each names its user by uid.
    pub modes_for: Vec<ModeRule>,
    pub guards: Guards,
    pub users: UserLimits,
    pub power: Option<Budget>,
}

impl Rules {
    pub fn of_mode(mode: Mode) -> Self {
        Self {
            mode,
            modes: Modes::default(),
            modes_for: Vec::new(),
            guards: Guards::default(),
            users: UserLimits::default(),
            power: None,
        }
    }

    pub fn actions_per_user(&self) -> usize {
        self.users.max_actions_per_hour.unwrap_or(self.guards.max_actions_per_hour)
    }

    pub(super) fn mode_of(&self, action: ActionKind, job: Option<&Job>) -> Mode {
        let fits = |rule: &&ModeRule| {
            job.is_some_and(|job| {
                rule.action.is_none_or(|kind| kind == action)
                    && rule.user.as_ref().is_none_or(|uid| uid.parse().ok() == job.about.job_id.owner())
                    && rule
                        .partition
                        .as_ref()
                        .is_none_or(|pattern| job.partition.as_ref().is_some_and(|it| pattern.matches(it)))
                    && rule.job.as_ref().is_none_or(|pattern| pattern.matches(&job.about.job))
            })
        };
        self.modes_for.iter().find(fits).map(|rule| rule.mode).or(self.modes.of(action)).unwrap_or(self.mode)
    }
}
