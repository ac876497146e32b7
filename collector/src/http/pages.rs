//! The pages' routes. They take a token as the API does: a browser that is refused gets a form, and its script then
//! asks again with the token. No cookie is set, so no other site can act in a person's name.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use jiff::Timestamp;

use super::{Api, aside, failure};
use crate::pages::{self, Listing, Range};

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const REFUSAL_BYTES: usize = 64 << 10;

pub fn guarded() -> Router<Arc<Api>> {
    Router::new().route("/", get(cluster)).route("/explain/{id}", get(explanation))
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
) -> Response {
    aside(api, move |api| {
        api.with_timeline(&id, |timeline| html(pages::explanation(&timeline, &range, Timestamp::now())))
    })
    .await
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
