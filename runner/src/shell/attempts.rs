//! Starting an attempt, signalling it, and seeing that nothing of it is left.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use relume_host::usage;
use relume_protocol::event::{Event, EventKind, Wait};
use relume_protocol::job_file::{RequestBy, Target};

use super::{Account, Message, Shell, Spread, teller};
use crate::applications::{Launch, Refusal};
use crate::attempt::{Attempt, NotRequested, Setting};
use crate::checkpoint::watcher::WatchRequest;
use crate::members::census;
use crate::slurm::client::{SlurmQuery, StepsLeft};
use crate::supervisor::{Exit, Input, MemberNews};

const MOST_WAITS: usize = 256;

/// Which of the job's processes a signal is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Whom {
    Group,
    Rest,
    All,
}

/// As a shell has it.
fn status_of(error: &io::Error) -> u8 {
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}

impl<W: FnMut(&Event)> Shell<W> {
    pub(super) fn look_for_tasks(&mut self, is_urgent: bool) {
        if let Some(tasks) =
            self.surroundings.steps_mut().and_then(|steps| steps.look(&self.processes, is_urgent))
        {
            self.recorder.link.send_tasks(tasks);
        }
    }

    pub(super) fn signal(&mut self, signal: i32, whom: Whom) {
        self.look_for_tasks(signal != libc::SIGCONT);
        let Some(attempt) = &self.attempt else { return };
        let is_unconditional = [libc::SIGKILL, libc::SIGCONT].contains(&signal);
        if let Some(spread) = self.spread.as_mut().filter(|it| is_unconditional || it.reaches_all()) {
            let has_had_it =
                self.surroundings.steps().is_some_and(|it| it.have_had_term) && signal == libc::SIGTERM;
            spread.look();
            // All but the launchers have had the signal for the group.
            if whom != Whom::Rest {
                spread.signal(signal, has_had_it);
            }
            return;
        }
        let is_meant = |is_in_group: bool| whom == Whom::All || is_in_group == (whom == Whom::Group);
        // Tasks stand for their `srun`, which is in the command's group.
        let steps = self.surroundings.steps().filter(|steps| steps.has_any && !is_unconditional);
        let tasks = steps.map(|_| self.processes.in_steps()).unwrap_or_default();
        let mut members = self.processes.members();
        members.retain(|member| {
            is_meant(attempt.is_in_group(member) || tasks.iter().any(|it| it.pid == member.pid))
        });
        if let Some(steps) = steps
            && is_meant(true)
        {
            members = steps.signal(&self.processes, members, signal);
        }
        members.iter().for_each(|member| member.signal(signal));
    }

    pub(super) fn spawn(&mut self, resume: Option<&Path>) -> Input {
        self.try_spawn(resume).unwrap_or_else(|(cause, status)| Input::SpawnFailed { cause, status })
    }

    fn try_spawn(&mut self, resume: Option<&Path>) -> Result<Input, (String, u8)> {
        let about = self.about();
        let (attempt, job) = (about.attempt, &self.adapted.job);
        let tell = teller(&self.messages, move |notice| Message::Notice { attempt: Some(attempt), notice });
        let mut launch = self.adapted.launch(resume).map_err(|Refusal(cause)| (cause, 1))?;
        let input = self
            .input
            .rewind()
            .map_err(|error| (format!("cannot give the job its standard input: {error}"), 1))?;
        let program = launch.command[0].clone();
        let setting = Setting::new(job, &about, resume, self.surroundings.steps_mut(), tell);
        let mut launches = vec![launch.clone()];
        if let Some(spread) = &mut self.spread {
            let members = self.supervisor.members();
            let prepared = spread.prepare(members, attempt, &setting, &mut launch);
            prepared.map_err(|error| (format!("cannot tell the job of its nodes: {error}"), 1))?;
            let count = if spread.has_commands() { members.working().len() } else { 1 };
            launches = (0..count).map(|node_rank| spread.launch_of(node_rank, &launch)).collect();
            self.resume_check.set_remote(!spread.works_here());
        }
        self.resume_check.attempt_started(resume.is_some());
        self.ask(WatchRequest::Watch);
        self.newest_checkpoint = resume.map(Path::to_owned);
        let has_members = self.spread.as_ref().is_some_and(|spread| spread.has_commands());
        let log = job.progress.log.as_ref().map(|log| job.folder.join(log));
        self.account =
            Some(Account::open(&job.command_from(resume.map(Path::to_string_lossy).as_deref()), log));
        let spawned =
            Attempt::spawn(job, setting, (launches.remove(0), input), &about, self.tick, has_members);
        let failed = |error| {
            (format!("cannot start {program:?}: {error}; check `command`, and your PATH"), status_of(&error))
        };
        let pid = self.attempt.insert(spawned.map_err(failed)?).pid;
        if let Some(spread) = &mut self.spread {
            spread.started(0, pid);
        }
        (1..).zip(launches).for_each(|(node_rank, launch)| self.spawn_member(node_rank, launch));
        Ok(Input::Spawned { pid })
    }

    fn spawn_member(&mut self, node_rank: usize, launch: Launch) {
        let (Some(attempt), Some(spread)) = (&self.attempt, &mut self.spread) else { return };
        match attempt.spawn_member(&self.adapted.job, launch) {
            Ok(pid) => spread.started(node_rank, pid),
            Err(error) => {
                let node = self.supervisor.members().working().swap_remove(node_rank);
                tracing::warn!("cannot start the job's command for {node}: {error}");
                let exited = MemberNews::Exited(Exit::Code(status_of(&error).into()));
                let _ = self.messages.send(Message::Input(Box::new(Input::Member(node, exited))));
            }
        }
    }

    /// The member gets the job's newest checkpoint, which may be later than the one that the attempt began from.
    pub(super) fn respawn(&mut self, node_rank: usize) {
        let Some(spread) = &mut self.spread else { return };
        let checkpoint = self.newest_checkpoint.as_ref().map(|path| path.display().to_string());
        let command = self.adapted.job.command_from(checkpoint.as_deref());
        let variables = Vec::from_iter(checkpoint.map(|path| ("RELUME_CHECKPOINT".to_owned(), path)));
        let mut launch = Launch { command, variables };
        spread.prepare_member(self.supervisor.members(), &mut launch);
        let launch = spread.launch_of(node_rank, &launch);
        self.spawn_member(node_rank, launch);
    }

    pub(super) fn request(&mut self) -> Option<Input> {
        self.requests += 1;
        self.look_for_tasks(true);
        let (job, attempt) = (&self.adapted.job, self.attempt.as_mut()?);
        let spread = self.spread.as_ref().filter(|spread| spread.reaches_all());
        let requested = match (spread, job.request().map(|request| &request.by)) {
            (Some(spread), Some(&RequestBy::Signal { number, to }))
                if to == Target::Ranks || spread.stands_for_ranks(attempt.pid) =>
            {
                spread.request(number, to)
            }
            _ => {
                let processes = (&self.processes, self.surroundings.steps());
                attempt.request(job, processes, self.requests, self.supervisor.is_asked_to_stop())
            }
        };
        if let Err(NotRequested(reason, cause)) = requested {
            return Some(Input::RequestFailed { withheld: Some(reason), cause });
        }
        self.ask(WatchRequest::Expect);
        self.record(EventKind::CheckpointRequested);
        None
    }

    /// Before a restart for a hang. Unless a stopped process explains the pause, it may be the job's way.
    pub(super) fn record_waits(&mut self) {
        let mut waits = usage::waits(self.supervisor.node(), &census::living(&self.processes));
        waits.extend(self.spread.iter().flat_map(Spread::waits));
        let is_stopped = |wait: &Wait| matches!(wait.state, 'T' | 't');
        if !waits.iter().any(is_stopped)
            && let Some(attempt) = &self.attempt
            && self.adapted.job.progress.stall_after.is_none()
        {
            self.facts.learned.fatal_pause =
                self.facts.learned.fatal_pause.max(Some(attempt.progress.still()));
            self.keep_learned();
        }
        // The rarest come first, since the others are likely to be waiting for those.
        let mut counts = HashMap::new();
        waits.iter().for_each(|wait| *counts.entry((wait.state, wait.function.clone())).or_insert(0) += 1);
        waits.sort_by_cached_key(|wait| (counts[&(wait.state, wait.function.clone())], wait.rank));
        waits.truncate(MOST_WAITS);
        if !waits.is_empty() {
            self.record(EventKind::WaitsRecorded { waits });
        }
    }

    pub(super) fn sweep(&mut self) -> Option<Input> {
        if self.attempt.is_none() || !self.processes.members().is_empty() {
            return None;
        }
        let matters = self.supervisor.may_be_for_a_node();
        let is_empty = self.spread.as_ref().map_or(Some(true), |spread| spread.sweep(matters))?;
        let mut attempt = self.attempt.take()?;
        let tails = attempt.close(|| self.is_ending.load(Ordering::Relaxed));
        if let Some(account) = &mut self.account {
            account.tails = tails;
        }
        attempt.progress.pass(Duration::ZERO, false, &attempt.scanner.take());
        let (trail, has_exited_cleanly) = (attempt.trail(), self.supervisor.has_exited_cleanly());
        let checked = self.resume_check.conclude(trail.clone(), Some(has_exited_cleanly));
        self.learn_steps(&trail, false);
        let emptied = Input::Emptied {
            step: attempt.progress.step(),
            has_moved: attempt.progress.has_moved(),
            checked,
            shortfall: has_exited_cleanly.then(|| self.adapted.shortfall()).flatten(),
        };
        let Some(steps) = self.surroundings.steps() else { return Some(emptied) };
        let has_lost_any = !self.supervisor.members().lost().is_empty()
            || self.spread.as_ref().is_some_and(|it| it.has_any_down());
        let left = match steps.has_any {
            _ if has_lost_any => StepsLeft::OnLostNode { is_empty },
            true => StepsLeft::Some,
            false => StepsLeft::NoneSeen,
        };
        steps.ask(SlurmQuery::Clear { emptied, steps: left });
        None
    }
}
