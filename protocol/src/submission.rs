//! What `relume submit` sends, and what an agent needs to start it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::event::{Allows, Gang, Submitted, Terms};

/// The most that a [`Submission`] may take as JSON. It stays in the journal, and travels in one Kafka message.
pub const MAX_BYTES: usize = 512 << 10;

/// The part of a job that only its runner reads. It may hold secrets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Submission {
    /// Where the job file was. Its folder is the job's.
    #[schema(value_type = String)]
    pub path: PathBuf,
    pub text: String,
    pub environment: BTreeMap<String, String>,
    pub umask: u32,
}

/// What is encrypted in a `job_submitted`. A reader that knows only the [`Submission`] passes over the rest.
#[derive(Serialize, Deserialize)]
pub struct Sealed {
    #[serde(flatten)]
    pub submission: Submission,
    /// What the journal says of the job, so that its agent can say it again.
    pub admitted: Option<(Submitted, Gang)>,
}

/// The body of `POST /api/v1/jobs`.
#[derive(Clone, Debug, Serialize, Deserialize, utoipa::ToSchema)]
pub struct NewJob {
    pub name: String,
    /// Whom it runs as. A user's token names that itself, and refuses any other.
    pub uid: Option<u32>,
    /// The user who ran `submit`, for whom an operator's token submits unless `uid` is given.
    pub caller_uid: u32,
    pub slots: u32,
    pub allows: Allows,
    pub submission: Submission,
    #[serde(flatten)]
    pub terms: Terms,
}
