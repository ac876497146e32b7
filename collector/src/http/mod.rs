//! The collector's HTTP routes. Reading takes a token from other hosts alone, and acting always takes one.

mod acts;
mod alerts;
mod openapi;
mod pages;
mod reads;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Router;
use axum::extract::{ConnectInfo, DefaultBodyLimit, Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use jiff::Timestamp;
use relume_bus::ClusterKey;
use relume_control::admission::Caller;
use relume_control::admission::{Refusal, Refused};
use relume_control::status::Status;
use relume_protocol::config::AlertRule;

use crate::metrics::Scrape;
use crate::{CollectorError, Http, Shared, lock};

const ANSWERS_AT_ONCE: usize = 2;
const MAX_BODY_BYTES: usize = 4 << 20;

struct Api {
    shared: Arc<Shared>,
    token: Option<String>,
    allow_root_jobs: bool,
    alerts: Vec<AlertRule>,
}

/// Serves on a thread of its own, until the process ends.
pub fn serve(
    Http { listener, token, tls, allow_root_jobs, alerts }: Http,
    shared: Arc<Shared>,
) -> Result<(), CollectorError> {
    let state = Arc::new(Api { shared, token, allow_root_jobs, alerts });
    let guard = || middleware::from_fn_with_state(state.clone(), authorise);
    let api = Router::new()
        .route("/status", get(reads::status))
        .route("/events", get(reads::events))
        .route("/nodes", get(reads::nodes))
        .route("/findings", get(reads::findings))
        .route("/jobs", get(reads::jobs))
        .route("/explain/{id}", get(reads::explain))
        .route("/timeline/{id}", get(reads::timeline))
        .route("/alerts", post(alerts::receive))
        .merge(acts::routes())
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(guard())
        .route("/openapi.json", get(openapi::document));
    let routes = pages::guarded()
        .route_layer(guard())
        .route_layer(middleware::map_response(pages::dress))
        .merge(pages::assets())
        .route("/metrics", get(metrics))
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(ready))
        .nest("/api/v1", api)
        .with_state(state);

    let acceptor = tls.as_ref().map(tls::acceptor).transpose()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(ANSWERS_AT_ONCE)
        .enable_all()
        .build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    crate::spawn("http", move || {
        let service = routes.into_make_service_with_connect_info::<SocketAddr>();
        let served = runtime.block_on(async {
            match acceptor {
                // axum knows the caller's address of any listener that is tapped.
                Some(acceptor) => {
                    axum::serve(tls::Listener::new(listener, acceptor).tap_io(|_| ()), service).await
                }
                None => axum::serve(listener, service).await,
            }
        });
        if let Err(error) = served {
            tracing::error!(%error, "the HTTP server has stopped");
        }
    })?;
    Ok(())
}

fn identify(
    authorization: Option<&str>,
    operators: Option<&str>,
    key: &ClusterKey,
    now: Timestamp,
) -> Result<Caller, Refused> {
    let offered = authorization
        .and_then(|value| value.strip_prefix("Bearer "))
        .map(str::trim)
        .filter(|token| !token.is_empty());
    let offered = offered
        .ok_or_else(|| (Refusal::NoToken, "this takes a token, which `relume token` makes".to_owned()))?;
    if operators.is_some_and(|token| constant_time_eq::constant_time_eq(offered.as_bytes(), token.as_bytes()))
    {
        return Ok(Caller::OPERATOR);
    }
    crate::token::verify(offered, key, now)
        .ok_or_else(|| (Refusal::BadToken, "the token has expired, or is not of this cluster".into()))
}

fn needs_token(method: &Method, caller: SocketAddr) -> bool {
    !(method.is_safe() && caller.ip().to_canonical().is_loopback())
}

async fn authorise(
    State(api): State<Arc<Api>>,
    ConnectInfo(from): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Response {
    if needs_token(request.method(), from) {
        let authorization =
            request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        match identify(authorization, api.token.as_deref(), api.shared.bus.key(), Timestamp::now()) {
            Ok(caller) => drop(request.extensions_mut().insert(caller)),
            Err(refused) => return api.refuse(refused),
        }
    }
    next.run(request).await
}

impl Api {
    fn refuse(&self, (refusal, cause): Refused) -> Response {
        self.shared.metrics.refused(refusal);
        let status = match refusal {
            Refusal::NoToken | Refusal::BadToken => {
                return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], cause + "\n")
                    .into_response();
            }
            Refusal::Forbidden => StatusCode::FORBIDDEN,
            Refusal::NotFound => StatusCode::NOT_FOUND,
            Refusal::Conflict => StatusCode::CONFLICT,
            Refusal::Invalid => StatusCode::BAD_REQUEST,
            Refusal::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, cause + "\n").into_response()
    }
}

fn failure(error: impl ToString) -> Response {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response()
}

/// Off the server's one thread: on a large site, a status takes a while.
async fn aside(api: Arc<Api>, answer: impl FnOnce(&Api) -> Response + Send + 'static) -> Response {
    tokio::task::spawn_blocking(move || answer(&api)).await.unwrap_or_else(failure)
}

async fn metrics(State(api): State<Arc<Api>>) -> Response {
    aside(api, |Api { shared, .. }| {
        let (controller, now) = (lock(&shared.controller), shared.now());
        let is_ready = shared.is_ready.load(Ordering::Relaxed);
        let status = controller.speaks_for_site(now).then(|| Status::of_site(&controller, now));
        let scrape = Scrape { now: now.time, is_ready, is_controller: controller.is_leading(), status };
        drop(controller);
        let with_type = |text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response();
        shared.metrics.render(&scrape).map_or_else(failure, with_type)
    })
    .await
}

async fn ready(State(api): State<Arc<Api>>) -> (StatusCode, &'static str) {
    if api.shared.is_ready.load(Ordering::Relaxed) {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "the journal is still being read, or cannot be written\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_read_from_this_host_needs_no_token() {
        let [here, mapped, elsewhere] =
            ["127.0.0.1:1", "[::ffff:127.0.0.1]:1", "192.0.2.1:1"].map(|a| a.parse().unwrap());
        assert!(!needs_token(&Method::GET, here) && !needs_token(&Method::GET, mapped));
        assert!(needs_token(&Method::POST, here) && needs_token(&Method::GET, elsewhere));

        let key = ClusterKey::generate();
        let identify = |offered, token| {
            identify(offered, token, &key, Timestamp::UNIX_EPOCH).map_err(|(refusal, _)| refusal)
        };
        assert_eq!(identify(Some("Bearer t"), Some("t")), Ok(Caller::OPERATOR));
        assert_eq!(identify(Some("Bearer u"), Some("t")), Err(Refusal::BadToken));
        for (offered, token) in [(None, Some("t")), (Some("Bearer "), Some("")), (None, None)] {
            assert_eq!(identify(offered, token), Err(Refusal::NoToken));
        }
    }
}
