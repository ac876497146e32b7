//! What the order to start a job holds, once it is decrypted.

use std::io;

use relume_bus::ClusterKey;
use relume_protocol::command::{Join, Start};
use relume_protocol::submission::{self, PAGE_SEPARATOR, Sealed, page_name, place_of_row};
use relume_runner::site::placed::Role;

pub fn open(key: &ClusterKey, start: &Start) -> Option<Sealed> {
    submission::open(&start.about.job_id, &start.sealed, |name, text| key.decrypt(name, text))
}

pub fn role(
    key: &ClusterKey,
    Join { start, winner, .. }: &Join,
    columns: Option<Vec<String>>,
) -> io::Result<Role> {
    let page = start.sealed.split(PAGE_SEPARATOR).nth(1);
    Ok(match (start.about.job_id.whole(), columns, winner) {
        (None, _, Some(winner)) => Role::Keeper { winner: *winner },
        (None, ..) if page.is_some() => {
            return Err(io::Error::other(
                "it has tasks or replicas, which this site's controller does not know; upgrade that",
            ));
        }
        (None, ..) => Role::Job,
        (Some(_), None, _) => Role::Copy,
        (Some(_), Some(columns), _) if columns.is_empty() => Role::Task { columns, values: Vec::new() },
        (Some((sweep, task)), Some(columns), _) => {
            let (number, row) = place_of_row(task);
            let values = || {
                serde_json::from_slice::<Vec<Vec<String>>>(&key.decrypt(&page_name(&sweep, number), page?)?)
                    .ok()?
                    .into_iter()
                    .nth(row)
            };
            Role::Task {
                columns,
                values: values().ok_or_else(|| io::Error::other("the order lacks the task's row"))?,
            }
        }
    })
}
