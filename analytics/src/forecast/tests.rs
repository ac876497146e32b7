use super::LoggedJob;
use super::*;

fn job(user: u64, program: u64, submit: i64, runtime: i64) -> LoggedJob {
    let traits = Traits { user, program, processors: 1, request_s: Some(86_400.0), queue: 0 };
    let (start, end) = (Some(submit + 5), Some(submit + 5 + runtime));
    LoggedJob { id: String::new(), traits, submit, start, end, runtime_s: Some(runtime as f64), size: 1 }
}

/// Five users with three programs each, whose runtimes scatter by a third.
fn log() -> Vec<LoggedJob> {
    let mut rng = fastrand::Rng::with_seed(1);
    let next = |index: i64| {
        let (user, program) = (rng.u64(1..6), rng.u64(1..4));
        job(
            user,
            program,
            200 * index,
            ((user * 5u64.pow(program as u32)) as f64 * (17.0 + 6.0 * rng.f64())) as i64,
        )
    };
    (0..4000).map(next).collect()
}

#[test]
fn each_kind_of_job_gets_its_own_runtime_and_the_bound_holds_for_nine_in_ten() {
    let jobs = log();
    let forecasts = Forecaster::default().replay(&jobs);
    let rows =
        jobs.iter().zip(&forecasts).map(|(job, it)| (job.runtime_s.unwrap(), it.expected_s, it.upper_s));
    let score = Score::of(rows.skip(1000)).unwrap();
    assert!(score.accuracy > 0.88 && (0.87..0.95).contains(&score.coverage), "{score:?}");
}

#[test]
fn changing_the_future_changes_no_earlier_forecast() {
    let (jobs, now) = (log(), 200 * 2000);
    let mut other = jobs.clone();
    for job in other.iter_mut().filter(|job| job.end >= Some(now)) {
        job.end = job.end.map(|end| end + 9999);
        job.runtime_s = job.runtime_s.map(|seconds| seconds + 9999.0);
        job.traits.user += u64::from(job.submit > now);
    }
    other.truncate(3000);
    let [first, second] = [&jobs, &other].map(|jobs| Forecaster::default().replay(jobs));
    assert_eq!(first[..=2000], second[..=2000]);
    assert_ne!(first[2001..3000], second[2001..]);
}

#[test]
fn jobs_that_are_still_running_tell_that_a_users_jobs_have_grown() {
    // Each day, ten jobs an hour apart take either a minute or twelve hours.
    let mut rng = fastrand::Rng::with_seed(2);
    let days: Vec<_> = (0..200).map(|_| if rng.bool() { 60 } else { 43_200 }).collect();
    let jobs: Vec<_> = (0..2000)
        .map(|index| job(1, 1, index / 10 * 86_400 + index % 10 * 3600, days[index as usize / 10]))
        .collect();
    let forecasts = Forecaster::default().replay(&jobs);
    let grown: Vec<_> = (100..200)
        .filter(|&day| days[day] > days[day - 1])
        .map(|day| forecasts[10 * day + 2].expected_s)
        .collect();
    assert!(grown.iter().filter(|&&seconds| seconds > 3600.0).count() > grown.len() * 4 / 5, "{grown:?}");
}

#[test]
fn a_sweep_of_unique_names_keeps_to_its_share_and_spares_other_history() {
    let (regular, neighbours, names) = (job(1, 1, 0, 60), job(2, 1, 0, 60), 3 * MOST_ONE_OFFS as u64);
    let mut jobs = vec![regular.clone(), neighbours.clone(), job(1, 1, 100, 60)];
    jobs.extend((2..names).map(|name| job(1, name, 100 * name as i64, 60)));
    let mut forecaster = Forecaster::default();
    forecaster.replay(&jobs);
    assert!(forecaster.partitions.len() < MOST_ONE_OFFS + 20, "{}", forecaster.partitions.len());

    let probes = [regular, neighbours, job(1, 2, 0, 60), job(1, names - 2, 0, 60)];
    assert_eq!(probes.map(|job| forecaster.submit(1e7, job.traits).1.alike), [2, 1, 0, 1]);
}

#[test]
fn a_job_that_outlives_its_forecast_always_has_time_left() {
    let forecast = Forecaster::default().replay(&log())[3999];
    assert_eq!(forecast.after(1.0).expected_s, forecast.expected_s - 1.0);
    for elapsed in [forecast.expected_s, forecast.upper_s, 86_399.0, 1e6] {
        let left = forecast.after(elapsed);
        assert!(0.0 < left.expected_s && left.expected_s <= left.upper_s, "{left:?}");
    }
}
