//! The pure cores at sizes that no one machine can run for real.

use std::sync::Arc;
use std::time::{Duration, Instant};

use relume_analytics::diagnoser::Diagnoser;
use relume_analytics::model::Model;
use relume_bus::ClusterKey;
use relume_control::admission::Caller;
use relume_control::admission::{Admission, ApiRequest};
use relume_control::controller::{Controller, Effect, Input, Now, Rules};
use relume_control::health::Health;
use relume_protocol::config::Mode;
use relume_protocol::counters::ProcessCounter as C;
use relume_protocol::event::{Event, Origin};
use relume_protocol::frame::{Decoder, Encoder, Part};
use relume_protocol::health::NodeReport;
use relume_protocol::id::{JobId, NodeName};
use relume_protocol::sample::{Identity, JobSample, Process, Sample};
use relume_protocol::submission::{NewJob, Submission};

use crate::Outcome;

const SAMPLES: u32 = 20;
const SECOND: Duration = Duration::from_secs(1);
const NODES: u64 = 5000;
const COUNTERS: [C; 12] = [
    C::CpuMicros,
    C::ChildCpuMicros,
    C::WaitMicros,
    C::AnonBytes,
    C::RssBytes,
    C::MinorFaults,
    C::ReadBytes,
    C::WriteBytes,
    C::ReadChars,
    C::WriteChars,
    C::VoluntarySwitches,
    C::InvoluntarySwitches,
];

/// A node's sample at this second, without jobs.
pub fn busy_ranks(node: NodeName, identities: &[Arc<Identity>], second: u32) -> Sample {
    let value = |counter| {
        (1 << 27) + if [C::AnonBytes, C::RssBytes].contains(&counter) { 0 } else { 1000 * u64::from(second) }
    };
    let counters = COUNTERS.into_iter().map(|counter| (counter, value(counter))).collect();
    Sample {
        sequence: second.into(),
        monotonic: second * SECOND,
        processes: identities
            .iter()
            .map(|identity| Process { identity: identity.clone(), state: b'R', counters })
            .collect(),
        ..Sample::empty(node, 1, SECOND)
    }
}

/// One node whose processes are all busy ranks, shared out among some jobs: through frames and diagnosis.
pub fn node(processes: u32, jobs: u32) -> Outcome {
    let job = |number: u32| JobId::new(1000, u64::from(number % jobs) << 16);
    let identity = |pid| Identity {
        pid,
        start_ticks: pid.into(),
        parent: 0,
        name: "rank".into(),
        job: Some(job(pid)),
        rank: Some(pid / jobs),
        ..Identity::default()
    };
    let identities: Vec<_> = (1..=processes).map(|pid| Arc::new(identity(pid))).collect();
    let (mut encoder, mut decoder, mut diagnoser) =
        (Encoder::default(), Decoder::default(), Diagnoser::new(Arc::new(Model::shipped())));
    let (began, mut diagnosed, mut refusal) = (Instant::now(), 0, None);
    for second in 0..SAMPLES {
        let sample = Sample {
            jobs: (0..jobs).map(|number| JobSample::starting(job(number), "job".into(), 1)).collect(),
            ..busy_ranks("n1".parse()?, &identities, second)
        };
        for message in encoder.encode(sample) {
            match Part::parse(&message).and_then(|part| decoder.push(part)) {
                Ok(sample) => diagnosed += sample.map(|sample| diagnoser.step(sample)).iter().count(),
                Err(reason) => refusal = refusal.or(Some(reason)),
            }
        }
    }
    let refusal = refusal.map_or_else(String::new, |reason| format!("; the others were skipped as {reason}"));
    println!(
        "{diagnosed} of {SAMPLES} samples diagnosed, in {:.0?} each{refusal}",
        began.elapsed() / SAMPLES
    );
    Ok(())
}

/// Jobs that are submitted to 5,000 nodes of ten slots, and then a minute's ticks of the controller.
pub fn queue(jobs: u64) -> Outcome {
    let (mut controller, key, mut admission) = (
        Controller::new("c".into(), Rules::of_mode(Mode::Auto), 1),
        ClusterKey::generate(),
        Origin::new("collector", 1),
    );
    let (mut now, mut refused) = (Now::default(), Vec::new());
    for number in 0..jobs {
        let submission = Submission {
            path: "/job.toml".into(),
            text: String::new(),
            environment: Default::default(),
            umask: 0,
        };
        let job = NewJob {
            name: format!("j{number}"),
            uid: None,
            caller_uid: 1000,
            slots: 1,
            allows: Default::default(),
            submission,
            terms: Default::default(),
        };
        match (Admission {
            controller: &controller,
            now,
            encrypt: &|name, text| key.encrypt(name, text),
            allow_root_jobs: false,
        })
        .admit(
            &Caller::OPERATOR,
            ApiRequest::Submit(Box::new(job), Default::default()),
            number << 16,
        ) {
            Ok(events) => events.into_iter().for_each(|(what, about)| {
                _ = controller.restore(&admission.stamp(Event { time: now.time, what, about }))
            }),
            Err((_, cause)) => refused.push(cause),
        }
    }
    let (began, ticks) = (Instant::now(), 60);
    [Input::CaughtUp, Input::Leadership(true)]
        .into_iter()
        .for_each(|input| feed(&mut controller, now, input));
    for _ in 0..ticks {
        now = Now { monotonic: now.monotonic + SECOND, time: now.time + SECOND };
        let mut placements = vec![Vec::new(); NODES as usize];
        for (id, node, placed) in controller
            .cluster
            .jobs
            .iter()
            .filter_map(|(id, job)| Some((id, job.node()?, job.live_placement()?)))
        {
            placements[node.as_str().parse::<usize>()?].push((id.clone(), placed.number));
        }
        for (node, placements) in placements.into_iter().enumerate() {
            let sample =
                Sample { monotonic: now.monotonic, ..Sample::empty(node.to_string().parse()?, 1, SECOND) };
            feed(
                &mut controller,
                now,
                Input::Health(Health::Report(
                    NodeReport { slots: 10, placements, ..crate::fleet::report(&sample) }.into(),
                )),
            );
        }
        feed(&mut controller, now, Input::Tick);
    }
    let placed = controller.cluster.jobs.values().filter(|job| job.placement().is_some()).count();
    let refusal =
        refused.first().map_or_else(String::new, |cause| format!("; {} refused: {cause}", refused.len()));
    println!(
        "{} jobs taken and {placed} placed, in {:.0?} for each second{refusal}",
        controller.cluster.jobs.len(),
        began.elapsed() / ticks
    );
    Ok(())
}

/// With a journal that hands each entry back at once.
fn feed(controller: &mut Controller, now: Now, input: Input) {
    let mut effects = std::collections::VecDeque::from(controller.step(now, input));
    while let Some(effect) = effects.pop_front() {
        if let Effect::Record(entry) = effect
            && controller.restore(&entry).is_ok()
        {
            effects.extend(controller.step(now, Input::Recorded(entry)));
        }
    }
}
