//! Takes turns among users, so that the one who has had least of the site is next.

use std::collections::VecDeque;

/// One user's waiting jobs in their own order, each with what its start would add to the user's `share`.
pub struct Turns<J> {
    pub share: f64,
    pub jobs: VecDeque<(J, f64)>,
}

/// All users' jobs in one order. Among equal shares, the user who is given first goes first.
pub fn interleave<J>(mut users: Vec<Turns<J>>) -> Vec<J> {
    let mut order = Vec::new();
    while let Some(user) =
        users.iter_mut().filter(|user| !user.jobs.is_empty()).min_by(|a, b| a.share.total_cmp(&b.share))
        && let Some((job, cost)) = user.jobs.pop_front()
    {
        user.share += cost;
        order.push(job);
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_with_wide_jobs_or_a_past_gets_fewer_turns() {
        let turns = |name: char, share, cost| Turns { share, jobs: [(name, cost); 4].into() };
        assert_eq!(
            String::from_iter(interleave(vec![turns('a', 0.0, 2.0), turns('b', 0.0, 1.0)])),
            "abbabbaa"
        );
        assert_eq!(
            String::from_iter(interleave(vec![turns('a', 2.5, 1.0), turns('b', 0.0, 1.0)])),
            "bbbabaaa"
        );
    }
}
