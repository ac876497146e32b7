//! The pages' routes. They take a token as the API does: a browser that is refused gets a form, and its script then
//! asks again with the token. No cookie is set, so no other site can act in a person's name.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use jiff::Timestamp;
use relume_control::admission::Caller;

use super::{Api, aside, failure, timelines, usage};
use crate::pages::{self, Listing, Range};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const USAGE_ROWS: usize = 200;
const REFUSAL_BYTES: usize = 64 << 10;

pub fn guarded() -> Router<Arc<Api>> {
    Router::new()
        .route("/", get(cluster))
        .route("/explain/{id}", get(explanation))
        .route("/usage", get(usage_page))
}

pub fn assets() -> Router<Arc<Api>> {
    let asset = |kind: &'static str, text: &'static str| {
        get(move || async move { ([(header::CONTENT_TYPE, kind)], text) })
    };
    Router::new()
        .route("/style.css", asset("text/css", pages::STYLE))
        .route("/live.js", asset("text/javascript", pages::SCRIPT))
}

fn html(page: askama::Result<String>) -> Response {
    page.map_or_else(failure, |page| Html(page).into_response())
}

async fn cluster(State(api): State<Arc<Api>>, Query(listing): Query<Listing>) -> Response {
    aside(api, move |api| {
        let recent = crate::lock(&api.shared.metrics.tally).recent();
        html(pages::cluster(&api.shared.status(), &recent, &listing, Timestamp::now()))
    })
    .await
}

async fn explanation(
    State(api): State<Arc<Api>>,
    Path(id): Path<String>,
    Query(range): Query<Range>,
    caller: Option<Extension<Caller>>,
) -> Response {
    match timelines::timeline(&api, id, caller.map(|it| it.0), true).await {
        Ok(timeline) => {
            aside(api, move |_| html(pages::explanation(&timeline, &range, Timestamp::now()))).await
        }
        Err(refused) => api.refuse(refused),
    }
}

async fn usage_page(State(api): State<Arc<Api>>, Query(span): Query<usage::Span>) -> Response {
    let since = span.since.clone().unwrap_or_else(|| "30d".into());
    let found = usage::of_site(&api, usage::Span { limit: span.limit.or(Some(USAGE_ROWS)), ..span }).await;
    found.map_or_else(|refused| api.refuse(refused), |usage| html(pages::usage(&usage, &since)))
}

/// Makes a page of a refusal, and keeps every page from loading anything from elsewhere.
pub async fn dress(mut response: Response) -> Response {
    let status = response.status();
    if !status.is_success() {
        let cause = axum::body::to_bytes(response.into_body(), REFUSAL_BYTES).await.unwrap_or_default();
        response =
            html(pages::refusal(String::from_utf8_lossy(&cause).trim(), status == StatusCode::UNAUTHORIZED));
        *response.status_mut() = status;
    }
    response.headers_mut().insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
