//! What an adapter notes in its workspace, such as the step at which a job's first attempt began.

use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::adapter::Refusal;

pub fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> Refusal {
    move |cause| Refusal(format!("cannot write {path:?}: {cause}"))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(path).ok()?).ok()
}

pub fn write(path: &Path, value: &impl Serialize) -> Result<(), Refusal> {
    let replace = || {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        draft.write_all(&serde_json::to_vec(value)?)?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        io::Result::Ok(())
    };
    replace().map_err(cannot_write(path))
}

/// What was noted first. If nothing was, `value` is noted now.
pub fn first<T: Serialize + DeserializeOwned>(path: &Path, value: impl FnOnce() -> T) -> Result<T, Refusal> {
    if let Some(noted) = read(path) {
        return Ok(noted);
    }
    let value = value();
    write(path, &value).map(|()| value)
}
