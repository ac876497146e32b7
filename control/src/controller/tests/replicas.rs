//! A replicated job's copies.

use relume_protocol::event::Replicas;

use super::*;

fn replicated(site: &mut Site, name: &str, replicas: Replicas) -> String {
    let placed = site.send(NewSubmission { replicas: Some(replicas), ..submission(name) }, &[]);
    site.pass(1);
    placed
}

fn copy(site: &Site, number: u32) -> String {
    site.named("j").about.job_id.part(number).to_string()
}

#[test]
fn a_replica_takes_only_an_idle_node_and_gives_it_up_to_the_next_job() {
    let mut site = Site::of_nodes(Mode::Observe, 3);
    assert_eq!(replicated(&mut site, "j", Replicas::Auto), "on:n1 on:n2");
    assert_eq!(site.shown("j").place(), "n1 and n2");
    assert_eq!(replicated(&mut site, "k", Replicas::Auto), "on:n3");
    assert_eq!(site.send(submission("next"), &[]), "job:cancelled on:n2");
    assert_eq!(site.send(submission("last"), &[]), "");
    assert_eq!(site.shown("j").place(), "n1");
}

#[test]
fn a_number_of_copies_waits_for_its_nodes_and_keeps_them() {
    let mut site = Site::with_job(Mode::Auto, 2);
    assert_eq!(replicated(&mut site, "r", Replicas::Count(3)), "");
    assert_eq!(site.end("j", Outcome::Succeeded), "job:succeeded on:n1 on:n2");
    assert_eq!(site.send(submission("next"), &[]), "");
}

#[test]
fn a_lost_copy_is_not_restarted_and_the_last_one_is() {
    let mut site = Site::of_nodes(Mode::Auto, 4);
    replicated(&mut site, "j", Replicas::Auto);
    site.cut_power("n1");
    let first = site.pass(20);
    assert!(first.contains("job:cancelled") && !first.contains("restart"), "{first}");
    site.cut_power("n2");
    assert!(site.pass(20).contains("restart:node_lost"));
}

#[test]
fn the_replica_of_a_copy_that_has_fallen_silent_is_not_given_up() {
    let mut site = Site::of_nodes(Mode::Auto, 2);
    replicated(&mut site, "j", Replicas::Auto);
    site.host("n1").is_heard = false;
    site.pass(5);
    assert_eq!(site.send(submission("next"), &[]), "");
}

#[test]
fn the_first_to_succeed_has_its_result_kept_once_the_other_has_stopped() {
    let mut site = Site::of_nodes(Mode::Auto, 2);
    replicated(&mut site, "j", Replicas::Auto);
    assert_eq!(site.end(&copy(&site, 2), Outcome::Succeeded), "job:succeeded");
    site.pass(1);
    assert_eq!(site.orders.pop().unwrap().entry.event.about.unwrap().job_id.as_str(), copy(&site, 1));
    assert_eq!(site.end(&copy(&site, 1), Outcome::Succeeded), "job:succeeded on:n2");
    assert_eq!(site.named("j").winner().unwrap().0, 2);
}

#[test]
fn a_job_fails_only_when_its_last_copy_has() {
    let mut site = Site::of_nodes(Mode::Auto, 2);
    replicated(&mut site, "j", Replicas::Count(2));
    assert_eq!(
        [1, 2].map(|number| site.end(&copy(&site, number), Outcome::Failed)),
        ["job:failed", "job:failed job:failed"]
    );
}
