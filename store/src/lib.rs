//! The checkpoint store: a shared folder or an S3 bucket, and any number of replicas.
//!
//! ```text
//! JOB/log/000000000007           the fence, in the first store alone
//! JOB/heartbeat-2                a count that the runner of placement 2 raises, in the first store alone
//! JOB/heartbeat-2-n7             the same for its helper on the node n7, with the address at which that listens
//! JOB/sets/p2-5/manifest.json    each file's name, size and checksum
//! JOB/sets/p2-5/files/...        the files, as the application wrote them
//! JOB/sets/p2-5/member-1/...     a manifest and files again, for a member that saves to its own disk
//! ```
//!
//! Invariants:
//! - A set counts only once the log names it, and the log does so only after a copy was read back and compared.
//! - A set is restored only if every byte matches its manifest, and the manifest matches the log.
//! - What cannot be reached is unknown: it is never a missing or a corrupt copy.

pub mod fence;
mod folder;
mod parallel;
mod replica;
#[cfg(test)]
mod replica_tests;
mod sets;
#[cfg(test)]
mod tests;

use std::path::Path;

use relume_protocol::config::{S3, StoreUrl};
use relume_protocol::id::{JobId, NodeName};
use serde::{Deserialize, Serialize};

pub use replica::Replica;
pub use sets::{Copied, SourceFile};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error("cannot reach {place}: {cause}")]
    Unreachable { place: String, cause: String },
    #[error("{place} {problem}")]
    Damaged { place: String, problem: &'static str },
    #[error("the job changed {0:?} while it was copied")]
    Changed(std::path::PathBuf),
    /// A file on this side of the copy.
    #[error("{0}")]
    Local(String),
    #[error("{0}")]
    Settings(String),
}

/// All that it takes to use a site's stores. It holds the S3 keys, so it goes only to processes that no user can read.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Access {
    stores: Vec<StoreUrl>,
    s3: Option<S3Access>,
}

#[derive(Clone, Serialize, Deserialize)]
struct S3Access {
    endpoint: Option<String>,
    region: String,
    key_id: String,
    secret_key: String,
    #[serde(default)]
    session_token: Option<String>,
}

impl Access {
    /// Keys are always explicit, so that the S3 client never asks a metadata service for any.
    pub fn new(stores: Vec<StoreUrl>, settings: &S3) -> Result<Self, StoreError> {
        if stores.iter().all(|url| matches!(url, StoreUrl::Folder(_))) {
            return Ok(Self { stores, s3: None });
        }
        let variable = |names: &[&str]| names.iter().find_map(|name| std::env::var(name).ok());
        let from_variables = || {
            Some((
                variable(&["AWS_ACCESS_KEY_ID"])?,
                variable(&["AWS_SECRET_ACCESS_KEY"])?,
                variable(&["AWS_SESSION_TOKEN"]),
            ))
        };
        let (key_id, secret_key, session_token) = match &settings.keys_file {
            Some(path) => read_keys(path)?,
            None => from_variables().ok_or_else(|| {
                StoreError::Settings(
                    "an S3 store needs keys: set s3.keys_file, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into(),
                )
            })?,
        };
        let region = settings.region.clone().or_else(|| variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]));
        let s3 = S3Access {
            endpoint: settings
                .endpoint
                .clone()
                .or_else(|| variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])),
            region: region.unwrap_or_else(|| "us-east-1".into()),
            key_id,
            secret_key,
            session_token,
        };
        Ok(Self { stores, s3: Some(s3) })
    }

    pub fn folder(path: &Path) -> Self {
        Self { stores: vec![StoreUrl::Folder(path.to_owned())], s3: None }
    }

    pub fn is_empty(&self) -> bool {
        self.stores.is_empty()
    }

    /// For root, before it becomes the job's user: makes the job's folders where that user could not.
    pub fn provide_for(&self, job: &JobId, uid: u32, gid: u32) {
        for url in &self.stores {
            let StoreUrl::Folder(store) = url else { continue };
            // Where root is squashed, the user makes it instead.
            if std::fs::create_dir(store.join(job.as_str())).is_ok()
                && std::os::unix::fs::lchown(store.join(job.as_str()), Some(uid), Some(gid)).is_err()
            {
                let _ = std::fs::remove_dir(store.join(job.as_str()));
            }
        }
    }

    /// The first is the one with the logs. Nothing is sent yet.
    pub fn open(&self) -> Result<Vec<Replica>, StoreError> {
        self.stores.iter().map(|url| Replica::open(url, self.s3.as_ref())).collect()
    }
}

fn read_keys(path: &Path) -> Result<(String, String, Option<String>), StoreError> {
    let text = std::fs::read_to_string(path)
        .map_err(|cause| StoreError::Settings(format!("cannot read the S3 keys {path:?}: {cause}")))?;
    match text.split_whitespace().collect::<Vec<_>>()[..] {
        [id, secret, ref token @ ..]
            if token.len() <= 1 && id.chars().all(|c| c.is_ascii_graphic() && c != '=') =>
        {
            Ok((id.into(), secret.into(), token.first().map(|&it| it.into())))
        }
        _ => Err(StoreError::Settings(format!(
            "{path:?} must hold two lines and nothing else: the access key's id, and the secret key. A session token may be a third"
        ))),
    }
}

/// One job's part of every store.
pub struct Store {
    replicas: Vec<Replica>,
}

impl Store {
    /// In a folder, the job's part is made so that only its owner can read the checkpoints.
    pub fn of_job(access: &Access, job: &JobId) -> Result<Self, StoreError> {
        let mut replicas: Vec<_> = access.open()?.iter().map(|replica| replica.below(job.as_str())).collect();
        let first = replicas.first_mut().ok_or_else(|| StoreError::Settings("no store is given".into()))?;
        first.make_private()?;
        first.anchor();
        Ok(Self { replicas })
    }

    /// For a job that has finished, and that no other runner has had. What cannot be deleted is left to `clean-store`.
    pub fn remove(&self) {
        self.replicas.iter().for_each(|replica| _ = replica.remove_all());
    }

    pub fn log(&self) -> Replica {
        self.replicas[0].below("log")
    }

    pub fn beat(&self, placement: u32, count: u64) -> Result<(), StoreError> {
        self.replicas[0].publish(&heartbeat(placement, None), count.to_string().into_bytes())
    }

    pub fn beat_as_helper(
        &self,
        placement: u32,
        node: &NodeName,
        beat: &HelperBeat,
    ) -> Result<(), StoreError> {
        let text = format!("{} {}", beat.count, beat.address);
        self.replicas[0].publish(&heartbeat(placement, Some(node)), text.into_bytes())
    }

    pub fn helper_beat(&self, placement: u32, node: &NodeName) -> Result<Option<HelperBeat>, StoreError> {
        let bytes =
            self.replicas[0].read(&heartbeat(placement, Some(node)), HEARTBEAT_BYTES)?.unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        let parse = |(count, address): (&str, &str)| {
            Some(HelperBeat { count: count.parse().ok()?, address: address.into() })
        };
        Ok(text.split_once(' ').and_then(parse))
    }
}

const HEARTBEAT_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct HelperBeat {
    pub count: u64,
    /// A host and a port.
    pub address: String,
}

fn heartbeat(placement: u32, helper: Option<&NodeName>) -> String {
    helper.map_or_else(|| format!("heartbeat-{placement}"), |node| format!("heartbeat-{placement}-{node}"))
}

/// A value that changes for as long as the runner, or its `helper` on that node, is alive and can reach the store. `None`
/// if there is none.
pub fn read_heartbeat(
    store: &Replica,
    job: &JobId,
    placement: u32,
    helper: Option<&NodeName>,
) -> Result<Option<u64>, StoreError> {
    let bytes = store.below(job.as_str()).read(&heartbeat(placement, helper), HEARTBEAT_BYTES)?;
    Ok(bytes.as_deref().map(relume_protocol::id::stable_hash))
}

/// What every version of a stored file has.
#[derive(serde::Deserialize)]
struct Versioned {
    version: u32,
}
