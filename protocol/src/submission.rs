//! What `relume submit` sends, and what an agent needs to start it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::event::{Allows, Gang, Needs, Submitted, Terms};
use crate::id::JobId;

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
    #[serde(default)]
    pub needs: Needs,
    /// Of a sweep, the titles of its rows' columns. An array has none. `None` for any other job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
}

/// A sweep's rows are encrypted in pages of this many, so that the order to start a task carries only one.
pub const ROWS_IN_PAGE: usize = 64;
/// In the `sealed` of a sweep, it stands before each page. A replicated job has one empty page, so that an agent which
/// knows neither cannot open them.
pub const PAGE_SEPARATOR: char = '.';

/// The number of the page with a task's row, and the row's place in it.
pub fn place_of_row(task: u32) -> (usize, usize) {
    let row = task.saturating_sub(1) as usize;
    (row / ROWS_IN_PAGE, row % ROWS_IN_PAGE)
}

/// What a page is encrypted for, in the place of a job's id.
pub fn page_name(sweep: &JobId, page: usize) -> String {
    format!("{sweep} {page}")
}

/// Of a `sealed`, the [`Sealed`] and the one page that a task or a copy needs.
pub fn sealed_for_part(sealed: &str, index: u32) -> String {
    let mut pieces = sealed.split(PAGE_SEPARATOR);
    let (job, page) =
        (pieces.next().unwrap_or_default(), pieces.nth(place_of_row(index).0).unwrap_or_default());
    format!("{job}{PAGE_SEPARATOR}{page}")
}

/// Opens the [`Sealed`] of a job, or that of a task's sweep. `decrypt` takes a name and a text.
pub fn open(job: &JobId, sealed: &str, decrypt: impl Fn(&str, &str) -> Option<Vec<u8>>) -> Option<Sealed> {
    let whole = job.whole().map_or_else(|| job.clone(), |(whole, _)| whole);
    serde_json::from_slice(&decrypt(whole.as_str(), sealed.split(PAGE_SEPARATOR).next()?)?).ok()
}

/// Where a job's output goes, and relume's own lines about it.
pub fn output_path(folder: &Path, job: &JobId) -> PathBuf {
    match job.whole() {
        Some((whole, index)) => output_folder(folder, &whole).join(format!("{index}.out")),
        None => folder.join(format!("relume-{job}.out")),
    }
}

/// It holds the output of a sweep's tasks, or of a replicated job's copies.
pub fn output_folder(folder: &Path, whole: &JobId) -> PathBuf {
    folder.join(format!("relume-{whole}"))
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
