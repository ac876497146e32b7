//! One URL that takes POST requests.

use std::path::Path;
use std::time::Duration;

use ureq::http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};

use super::ExportError;
use crate::https;
use crate::metrics::Metrics;

pub struct Target {
    /// As a metric's label.
    pub name: &'static str,
    /// Without a user and a password, for messages.
    pub url: String,
    uri: Uri,
    headers: HeaderMap,
    http: ureq::Agent,
    is_failing: bool,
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
        let uri: Uri = url.parse()?;
        let header = |(name, value): &(String, String)| {
            let pair = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            pair.ok_or_else(|| ExportError::Header(name.clone()))
        };
        let user =
            uri.authority().and_then(|it| it.as_str().rsplit_once('@')).map(|(user, _)| format!("{user}@"));
        Ok(Self {
            name,
            headers: headers.iter().map(header).collect::<Result<_, _>>()?,
            http: https::client(std::slice::from_ref(&url), ca_file, patience)?,
            url: url.replacen(&user.unwrap_or_default(), "", 1),
            uri,
            is_failing: false,
        })
    }

    pub fn post(&self, body: &[u8]) -> Result<(), Failure> {
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
            (ureq::http::Method::POST, self.uri.clone(), self.headers.clone());
        match self.http.run(request).map(|response| response.status()) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => Err(Failure {
                cause: format!("it answers {status}"),
                is_passing: status.is_server_error() || status == 429,
            }),
            Err(error) => Err(Failure { cause: error.to_string(), is_passing: true }),
        }
    }

    /// Counts the request, and logs the first failure in a row.
    pub fn deliver(&mut self, body: &[u8], metrics: &Metrics) -> Result<(), Failure> {
        let result = self.post(body);
        metrics.exported(self.name, result.is_ok());
        if let Some(failure) = result.as_ref().err()
            && !self.is_failing
        {
            tracing::warn!("cannot send to {}: {}", self.url, failure.cause);
        }
        self.is_failing = result.is_err();
        result
    }
}
