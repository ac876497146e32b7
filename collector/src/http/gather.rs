//! Each collector has only its own nodes' samples, so the one that is asked asks the others.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use relume_control::admission::Caller;
use relume_protocol::event::json_line;
use serde::{Deserialize, Serialize};

use super::{Api, aside, blocking};
use crate::observed::{Answer, Question};
use crate::{Access, CollectorError, https, lock, token};

/// It is for collectors alone, and no part of the API.
pub const ROUTE: &str = "/between-collectors";
const PATIENCE: Duration = Duration::from_secs(20);
const TOKEN_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Peers {
    client: reqwest::Client,
    urls: Vec<String>,
}

impl Peers {
    /// `None` on a site that names no collectors.
    pub fn of(Access { collectors, tls, .. }: &Access) -> Result<Option<Self>, CollectorError> {
        let scheme = if tls.is_some() { "https" } else { "http" };
        let urls = Vec::from_iter(collectors.iter().map(|address| format!("{scheme}://{address}{ROUTE}")));
        let build = || {
            Ok(https::builder(&urls, tls.as_ref().and_then(|tls| tls.ca_file.as_deref()))?
                .timeout(PATIENCE)
                .build()?)
        };
        let client = (!urls.is_empty()).then(build).transpose().map_err(CollectorError::Client)?;
        Ok(client.map(|client| Self { client, urls }))
    }
}

#[derive(Serialize, Deserialize)]
struct Asked<Q> {
    /// The asker's, which finds its own address among the others.
    run: u64,
    question: Q,
}

#[derive(Serialize, Deserialize)]
struct Part {
    collector: String,
    run: u64,
    answer: Answer,
}

pub async fn answer(State(api): State<Arc<Api>>, body: Bytes) -> Response {
    let own = lock(&api.shared.controller).report();
    match serde_json::from_slice::<Asked<Question>>(&body) {
        Ok(asked) if asked.run == own.run => StatusCode::NO_CONTENT.into_response(),
        Ok(Asked { question, .. }) => {
            let part = move |api: &Api| Part {
                collector: own.collector,
                run: own.run,
                answer: api.shared.observed.answer(&question),
            };
            aside(api, |api| Json(part(api)).into_response()).await
        }
        Err(error) => (StatusCode::BAD_REQUEST, error.to_string()).into_response(),
    }
}

/// A collector that is known to be at work, and that gives no answer, is among the gaps.
pub async fn gather(api: &Arc<Api>, question: Question) -> Answer {
    let (own, mut silent) = {
        let controller = lock(&api.shared.controller);
        let own = controller.report();
        (own.run, controller.colleagues.names(api.shared.now().monotonic, &own))
    };
    let peers = lock(&api.peers).clone();
    let named = peers.as_ref().map_or(0, |peers| peers.urls.len());
    // One that is not heard from is down, and would only be waited for.
    let peers = peers.filter(|_| !silent.is_empty());
    let body = json_line(&Asked { run: own, question: &question });
    let token = token::issue(
        &Caller { uid: None, is_operator: false },
        api.shared.bus.key(),
        Timestamp::now() + TOKEN_LIFE,
    );
    let requests = peers.iter().flat_map(|peers| peers.urls.iter().map(|url| peers.client.post(url)));
    let ask = async |request: reqwest::RequestBuilder| {
        let response =
            request.bearer_auth(&token).body(body.clone()).send().await.ok()?.error_for_status().ok()?;
        serde_json::from_slice::<Part>(&response.bytes().await.ok()?).ok()
    };
    let others = futures::future::join_all(Vec::from_iter(requests.map(ask)));
    let (all, others) =
        futures::join!(blocking(api.clone(), move |api| api.shared.observed.answer(&question)), others);
    let (mut all, mut runs) = (all, vec![own]);
    for part in others.into_iter().flatten() {
        if !runs.contains(&part.run) {
            runs.push(part.run);
            silent.retain(|name| *name != part.collector);
            all.merge(part.answer);
        }
    }
    let unheard = named.saturating_sub(runs.len() + silent.len());
    all.gaps.extend(silent.iter().map(|name| {
        format!("The nodes of the collector {name} are missing; is its address among `collectors`?")
    }));
    all.gaps.extend((unheard > 0).then(|| {
        format!("{unheard} of the {named} `collectors` did not answer, so their history is missing.")
    }));
    all
}
