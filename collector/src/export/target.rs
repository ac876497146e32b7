//! One URL that takes POST requests.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reqwest::Url;
use reqwest::blocking::Client;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use super::ExportError;
use crate::https;
use crate::metrics::Metrics;

pub struct Target {
    /// As a metric's label.
    pub name: &'static str,
    /// Without a user and a password, for messages.
    pub url: String,
    with_user: Url,
    headers: HeaderMap,
    http: Client,
    is_failing: AtomicBool,
}

pub struct Failure {
    pub cause: String,
    /// The same request may succeed later.
    pub is_passing: bool,
}

impl Target {
    pub fn new(
        name: &'static str,
        url: String,
        headers: &[(String, String)],
        ca_file: Option<&Path>,
        patience: Duration,
    ) -> Result<Self, ExportError> {
        relume_protocol::config::parse_url(&url).map_err(ExportError::Url)?;
        let with_user =
            Url::parse(&url).map_err(|cause| ExportError::Url(format!("a URL is wrong: {cause}")))?;
        let mut shown = with_user.clone();
        let _ = (shown.set_password(None), shown.set_username(""));
        let header = |(name, value): &(String, String)| {
            let pair = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            pair.ok_or_else(|| ExportError::Header(name.clone()))
        };
        Ok(Self {
            name,
            headers: headers.iter().map(header).collect::<Result<_, _>>()?,
            http: https::client(std::slice::from_ref(&url), ca_file, patience)?,
            url: shown.into(),
            with_user,
            is_failing: AtomicBool::new(false),
        })
    }

    pub fn post(&self, body: &[u8]) -> Result<(), Failure> {
        let request = self.http.post(self.with_user.clone()).headers(self.headers.clone());
        match request.body(body.to_vec()).send().map(|response| response.status()) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(Failure {
                cause: format!("it answers {status}"),
                is_passing: status.is_server_error() || status == 429,
            }),
            Err(error) => Err(Failure { cause: https::cause_of(&error), is_passing: true }),
        }
    }

    /// Counts the request, and logs the first failure in a row.
    pub fn deliver(&self, body: &[u8], metrics: &Metrics) -> Result<(), Failure> {
        let result = self.post(body);
        metrics.exported(self.name, result.is_ok());
        let was_failing = self.is_failing.swap(result.is_err(), Ordering::Relaxed);
        if !was_failing && let Err(failure) = &result {
            tracing::warn!("cannot send to {}: {}", self.url, failure.cause);
        }
        result
    }
}
