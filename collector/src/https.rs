//! An HTTP client for the site's own services.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::{self, PemObject};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const CONNECT_WITHIN: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("cannot read the certificates in {path:?}: {cause}")]
pub struct TrustError {
    path: PathBuf,
    cause: pem::Error,
}

fn trust(ca_file: Option<&Path>) -> Result<TlsConfig, TrustError> {
    let read = |path: &Path| {
        let found: Result<Vec<_>, _> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
        found.map_err(|cause| TrustError { path: path.to_owned(), cause })
    };
    let roots = ca_file.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), read)?;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    #[expect(
        deprecated,
        reason = "the S3 client brings ring already, and the other provider is a second C library"
    )]
    let builder = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    Ok(builder.root_certs(RootCerts::new_with_certs(&roots)).build())
}

/// For requests to `urls`. It trusts `ca_file`, or else the system's authorities. A status is no error to it.
pub fn client(
    urls: &[String],
    ca_file: Option<&Path>,
    patience: Duration,
) -> Result<ureq::Agent, TrustError> {
    // A site's proxy leads out of the cluster, and should not see a token.
    let mut config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    if urls.iter().any(|url| url.to_ascii_lowercase().starts_with("https")) {
        config = config.tls_config(trust(ca_file)?);
    }
    Ok(config.timeout_global(Some(patience)).timeout_connect(Some(CONNECT_WITHIN)).build().into())
}
