//! Where `status` and `events` look.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use relume_protocol::config::Config;
use serde::de::DeserializeOwned;

const PATIENCE: Duration = Duration::from_secs(30);

/// With neither flag, this user's local jobs are read from their own journals.
#[derive(clap::Args)]
pub struct Source {
    /// Ask the collector that these settings name
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Ask the collector at this address; from another host, put the token in RELUME_TOKEN
    #[arg(long)]
    url: Option<String>,
}

pub struct Client {
    http: ureq::Agent,
    base: String,
    token: Option<String>,
}

impl Source {
    pub fn client(&self) -> anyhow::Result<Option<Client>> {
        let config = self.config.as_deref().map(Config::load).transpose()?;
        let address = self.url.as_ref().or(config.as_ref().map(|config| &config.listen));
        Ok(address.map(|address| Client::new(address, config.as_ref())))
    }
}

impl Client {
    pub fn new(address: &str, config: Option<&Config>) -> Self {
        let scheme = if address.contains("://") { "" } else { "http://" };
        // On the collector's own host no token is needed, so a file that cannot be read is no error.
        let from_file = || std::fs::read_to_string(&config?.token_file).ok();
        Self {
            // A site's proxy leads out of the cluster, and should not see the token.
            http: ureq::Agent::config_builder().proxy(None).timeout_global(Some(PATIENCE)).build().into(),
            base: format!("{scheme}{}", address.trim_end_matches('/')),
            token: std::env::var("RELUME_TOKEN").ok().or_else(from_file),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        let mut request = self.http.get(format!("{}/api/v1/{path}", self.base));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        match request.call() {
            Ok(response) => {
                serde_json::from_reader(std::io::BufReader::new(response.into_body().into_reader()))
                    .with_context(|| format!("{} does not answer as a relume collector does", self.base))
            }
            Err(ureq::Error::StatusCode(401)) => {
                anyhow::bail!("{} wants the operator's token; give --config, or set RELUME_TOKEN", self.base)
            }
            Err(error) => anyhow::bail!(
                "no collector answers at {} ({error}); start one, or correct the address",
                self.base
            ),
        }
    }
}
