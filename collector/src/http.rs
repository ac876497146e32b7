//! The collector's HTTP routes. All of them only read.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::{ConnectInfo, Query, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Deserialize;

use crate::status::Status;
use crate::{Http, Shared, lock};

const PAGE_EVENTS: u32 = 1000;

/// Serves on a thread of its own, until the process ends.
pub fn serve(Http { listener, token }: Http, shared: Arc<Shared>) -> std::io::Result<()> {
    let api = Router::new()
        .route("/status", get(|State(shared): State<Arc<Shared>>| async move { Json(status(&shared)) }))
        .route("/events", get(events))
        .layer(middleware::from_fn_with_state(token, authorise));
    let routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/healthz", get(|| async { "ok\n" }))
        .route("/readyz", get(ready))
        .nest("/api/v1", api)
        .with_state(shared);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    crate::spawn("http", move || {
        let service = routes.into_make_service_with_connect_info::<SocketAddr>();
        if let Err(error) = runtime.block_on(async { axum::serve(listener, service).await }) {
            tracing::error!(%error, "the HTTP server has stopped");
        }
    })?;
    Ok(())
}

fn is_allowed(caller: SocketAddr, authorization: Option<&str>, token: Option<&str>) -> bool {
    let offered = authorization.and_then(|value| value.strip_prefix("Bearer "));
    let matches = |(offered, token): (&str, &str)| {
        constant_time_eq::constant_time_eq(offered.as_bytes(), token.as_bytes())
    };
    caller.ip().to_canonical().is_loopback()
        || offered.zip(token.filter(|token| !token.is_empty())).is_some_and(matches)
}

async fn authorise(
    State(token): State<Option<String>>,
    ConnectInfo(caller): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let authorization = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    if is_allowed(caller, authorization, token.as_deref()) {
        return next.run(request).await;
    }
    let remedy = "callers from other hosts need the operator's token\n";
    (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], remedy).into_response()
}

fn status(shared: &Shared) -> Status {
    Status::of_site(shared.mode, &lock(&shared.controller).roster, &lock(&shared.nodes))
}

fn failure(error: impl ToString) -> Response {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response()
}

async fn metrics(State(shared): State<Arc<Shared>>) -> Response {
    let with_type = |text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text).into_response();
    shared.metrics.render(&status(&shared)).map_or_else(failure, with_type)
}

async fn ready(State(shared): State<Arc<Shared>>) -> (StatusCode, &'static str) {
    if shared.is_ready.load(Ordering::Relaxed) {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "the journal is still being read, or cannot be written\n")
    }
}

#[derive(Deserialize)]
struct Paging {
    #[serde(default)]
    after: i64,
    limit: Option<u32>,
}

async fn events(State(shared): State<Arc<Shared>>, Query(paging): Query<Paging>) -> Response {
    let limit = paging.limit.unwrap_or(PAGE_EVENTS).min(PAGE_EVENTS);
    lock(&shared.journal).page(paging.after, limit).map_or_else(failure, |page| Json(page).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn callers_from_other_hosts_need_the_token() {
        let [here, mapped, elsewhere] =
            ["127.0.0.1:1", "[::ffff:127.0.0.1]:1", "192.0.2.1:1"].map(|a| a.parse().unwrap());
        assert!(is_allowed(here, None, Some("t")) && is_allowed(mapped, None, None));
        assert!(is_allowed(elsewhere, Some("Bearer t"), Some("t")));
        for (offered, token) in
            [(None, Some("t")), (Some("Bearer u"), Some("t")), (Some("Bearer "), Some("")), (None, None)]
        {
            assert!(!is_allowed(elsewhere, offered, token));
        }
    }
}
