//! An HTTP client for the site's own services.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::Certificate;
use reqwest::blocking::Client;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::{self, PemObject};

const CONNECT_WITHIN: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot read the certificates in {path:?}: {cause}")]
    Trust { path: PathBuf, cause: pem::Error },
    #[error("cannot make an HTTP client: {}", cause_of(.0))]
    Setup(#[from] reqwest::Error),
}

/// For requests to `urls`. It trusts `ca_file`, or else the system's authorities.
pub fn client(urls: &[String], ca_file: Option<&Path>, patience: Duration) -> Result<Client, ClientError> {
    Ok(reqwest::blocking::ClientBuilder::from(builder(urls, ca_file)?).timeout(patience).build()?)
}

/// The same for a task of the HTTP server.
pub(crate) fn builder(
    urls: &[String],
    ca_file: Option<&Path>,
) -> Result<reqwest::ClientBuilder, ClientError> {
    let needs_tls = urls.iter().any(|url| url.to_ascii_lowercase().starts_with("https"));
    let mut client = reqwest::Client::builder()
        // A site's proxy leads out of the cluster, and should not see a token.
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(concat!("relume/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_WITHIN)
        .tls_built_in_root_certs(needs_tls && ca_file.is_none());
    if needs_tls && let Some(path) = ca_file {
        let found: Result<Vec<_>, _> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
        let roots = found.map_err(|cause| ClientError::Trust { path: path.to_owned(), cause })?;
        // A site's bundle may hold certificates that rustls cannot read.
        for root in roots.into_iter().filter(|root| RootCertStore::empty().add(root.clone()).is_ok()) {
            client = client.add_root_certificate(Certificate::from_der(&root)?);
        }
    }
    Ok(client)
}

/// reqwest's own message says only that a request has failed.
pub fn cause_of(error: &reqwest::Error) -> String {
    let chain = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
    chain.last().unwrap_or(error).to_string()
}
