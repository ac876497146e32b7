//! What a killed runner leaves behind.

use std::time::{Duration, Instant};

use crate::process::{Member, everyone, marked, with_descendants};

/// How long the processes of a killed runner's attempt may take to die.
const ORPHANS_WITHIN: Duration = Duration::from_secs(30);

/// Kills what a runner left behind when it was killed: the user's processes that have this variable. Fails with the
/// pid of one that does not end.
pub fn end(uid: u32, name: &'static str, value: &str) -> Result<(), u32> {
    let deadline = Instant::now() + ORPHANS_WITHIN;
    let mut orphans = orphans(uid, name, value);
    if !orphans.is_empty() {
        tracing::warn!("ending {} processes that a killed run of this job left behind", orphans.len());
    }
    while let Some(first) = orphans.first() {
        if Instant::now() > deadline {
            return Err(first.pid);
        }
        orphans.iter().for_each(|orphan| orphan.signal(libc::SIGKILL));
        std::thread::sleep(Duration::from_millis(20));
        orphans = self::orphans(uid, name, value);
    }
    Ok(())
}

fn orphans(uid: u32, name: &'static str, value: &str) -> Vec<Member> {
    // A process that CRIU restored has the variables of its first attempt, and its cradle those of this one.
    let mut members = with_descendants(marked(everyone(), uid, name, value));
    members.retain(|member| member.is_of(uid) && member.stat.state != b'Z');
    members
}
