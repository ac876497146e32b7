//! The findings of one run, as the live diagnoser would have made them.

use std::sync::Arc;

use jiff::Timestamp;
use relume_protocol::event::{EventKind, Finding, JobRef};
use relume_protocol::sample::{self, Sample};

use crate::diagnoser::Diagnoser;
use crate::model::Model;
use crate::recording::{Fault, Run};

pub struct Found {
    pub finding: Finding,
    pub about: Option<JobRef>,
    pub opened: Timestamp,
    pub closed: Timestamp,
    /// Its culprit's pid, and those of that one's ancestors.
    pub lineage: Vec<u32>,
    pub may_lead_to_action: bool,
}

impl Found {
    /// Whether it is of the fault's kind and, if the label names a job, about that one.
    pub fn fits(&self, fault: &Fault) -> bool {
        let is_about = |named: &String| {
            self.about.as_ref().is_some_and(|it| it.job == *named || it.job_id.as_str() == named)
        };
        self.finding.kind == fault.kind && fault.job.as_ref().is_none_or(is_about)
    }
}

pub fn findings(model: &Arc<Model>, run: &Run) -> Vec<Found> {
    let (mut diagnoser, mut all) = (Diagnoser::new(model.clone()), Vec::<Found>::new());
    for sample in &run.samples {
        let diagnosis = diagnoser.step(sample.clone());
        for event in diagnosis.events {
            match event.what {
                EventKind::FindingOpened(finding) => {
                    let lineage = lineage(sample, finding.culprit.as_ref().map(|culprit| culprit.pid));
                    all.push(Found {
                        finding,
                        about: event.about,
                        opened: event.time,
                        closed: Timestamp::MAX,
                        lineage,
                        may_lead_to_action: false,
                    });
                }
                EventKind::FindingClosed(finding) => {
                    all.iter_mut()
                        .filter(|it| it.finding.id == finding.id)
                        .for_each(|it| it.closed = event.time);
                }
                _ => {}
            }
        }
        for job in &diagnosis.jobs {
            for symptom in job.symptoms.iter().filter(|it| job.may_lead_to_action(it, sample.interval)) {
                all.iter_mut()
                    .filter(|it| it.finding.id == symptom.finding)
                    .for_each(|it| it.may_lead_to_action = true);
            }
        }
    }
    all
}

fn lineage(sample: &Sample, pid: Option<u32>) -> Vec<u32> {
    let parent = |&pid: &u32| Some(sample::find(&sample.processes, pid)?.identity.parent);
    std::iter::successors(pid, parent).take(sample.processes.len()).collect()
}
