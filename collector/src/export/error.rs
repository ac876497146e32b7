//! Why an export cannot be set up.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("{name} takes {expected}")]
    Variable { name: String, expected: &'static str },
    #[error("{name} is {given:?}, and relume takes {} or {}", known[0], known[1])]
    UnknownWord { name: String, given: String, known: [&'static str; 2] },
    #[error("OTEL_EXPORTER_OTLP_*: {0}")]
    Otlp(Box<Self>),
    #[error("{0}")]
    Url(String),
    #[error("the header {0:?} has a character that HTTP does not allow")]
    Header(String),
    #[error(transparent)]
    Client(#[from] crate::https::ClientError),
    #[error("cannot read {path:?}: {cause}")]
    Token { path: PathBuf, cause: io::Error },
}
