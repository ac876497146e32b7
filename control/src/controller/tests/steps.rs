//! What tests of several parts do to a site and its jobs.

use super::*;

pub const STOPPED: fn(Now) -> Option<Heartbeat> = |_| Some(Some(1));

pub fn new_job(name: &str) -> ApiRequest {
    let submission =
        Submission { path: "/j.toml".into(), text: String::new(), environment: BTreeMap::new(), umask: 0 };
    ApiRequest::Submit(
        Box::new(NewJob {
            name: name.into(),
            uid: None,
            caller_uid: 1000,
            slots: 1,
            allows: ALL,
            submission,
            terms: Default::default(),
        }),
        Default::default(),
    )
}

pub fn submission(name: &str) -> NewSubmission {
    let ApiRequest::Submit(job, gang) = new_job(name) else { unreachable!() };
    NewSubmission::of(*job, gang)
}

pub fn sweep(name: &str, tasks: &str) -> NewSubmission {
    NewSubmission {
        sweep: Some(NewSweep { tasks: tasks.parse().unwrap(), ..NewSweep::default() }),
        ..submission(name)
    }
}

pub fn leak(seconds_left: u32, used_share: f64) -> Harm {
    Harm::NearingLimit { time_left: seconds_left * SECOND, used_share, is_rising: true }
}

impl Site {
    /// With the job `j` on n1.
    pub fn with_job(mode: Mode, nodes: usize) -> Self {
        let mut site = Self::of_nodes(mode, nodes);
        assert_eq!(site.ask(new_job("j")), "on:n1");
        site.job = assessment(site.named("j").about.job_id);
        site.pass(1);
        site
    }

    pub fn named(&self, name: &str) -> crate::cluster::Job {
        let called = self.controller.cluster.jobs_called(name);
        called.into_iter().max_by_key(|job| job.queue_position).unwrap().clone()
    }

    /// It waits for the jobs that have these names.
    pub fn send(&mut self, new: NewSubmission, after: &[&str]) -> String {
        let after = after.iter().map(|name| self.named(name).as_dependency()).collect();
        self.ask(ApiRequest::SubmitWith(Box::new(new), after))
    }

    /// The names of the jobs that run, with a space between them.
    pub fn running(&self) -> String {
        let mut names: Vec<_> = self
            .controller
            .cluster
            .active()
            .filter(|job| job.is_running())
            .map(|job| job.about.job.as_str())
            .collect();
        names.sort();
        names.join(" ")
    }

    pub fn shown(&self, name: &str) -> crate::status::JobStatus {
        crate::status::View::new(&self.controller, self.now).job(&self.named(name))
    }

    pub fn end(&mut self, name: &str, outcome: Outcome) -> String {
        let id = self.named(name).about.job_id;
        self.hosts.values_mut().for_each(|host| host.placements.retain(|(job, _)| *job != id));
        self.job_says(name, EventKind::JobFinished { outcome, attempts: 1, detail: String::new() })
    }

    pub fn host(&mut self, node: &str) -> &mut Host {
        self.hosts.get_mut(&name(node)).unwrap()
    }

    pub fn cut_power(&mut self, node: &str) {
        *self.host(node) =
            Host { is_heard: false, unreached_by: 8, placements: Vec::new(), ..self.host(node).clone() };
        self.heartbeat = STOPPED;
    }

    pub fn repair(&mut self, node: &str) {
        (self.host(node).is_heard, self.host(node).unreached_by) = (true, 0);
    }

    pub fn job_says(&mut self, job: &str, what: EventKind) -> String {
        let job = self.named(job);
        self.say(job.about.clone(), Some(job.placement_number()), what);
        self.read_back()
    }

    pub fn leave(&mut self, job: &str, reason: Departure) -> String {
        let (node, placement) = (self.named(job).node().unwrap().clone(), self.named(job).placement_number());
        self.host(node.as_str()).placements.clear();
        self.job_says(job, EventKind::PlacementEnded { node, placement, reason, detail: String::new() })
    }

    pub fn interval(&mut self) -> f64 {
        self.pass(2);
        self.named("j").estimates.cadence.unwrap().interval_s
    }

    pub fn submit(
        &mut self,
        name: &str,
        slots: u32,
        priority: Priority,
        deadline_s: Option<u32>,
        time_s: u32,
    ) -> String {
        let ApiRequest::Submit(job, gang) = new_job(name) else { unreachable!() };
        let terms = Terms {
            priority,
            deadline: deadline_s.map(|it| self.now.time + it * SECOND),
            preemptible: priority == Priority::Low,
            time_s: Some(time_s),
        };
        self.ask(ApiRequest::Submit(Box::new(NewJob { slots, terms, ..*job }), gang))
    }

    pub fn finish(&mut self, name: &str) {
        let job = self.named(name);
        let finished =
            EventKind::JobFinished { outcome: Outcome::Succeeded, attempts: 1, detail: String::new() };
        self.say(job.about.clone(), job.placement().map(|it| it.number), finished);
        self.read_back();
    }
}
