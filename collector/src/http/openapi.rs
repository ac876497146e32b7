//! The API's OpenAPI document, from the types that it sends and takes.

use axum::Json;
use relume_control::admission::{Answer, NewJobOnNodes, NewSilence, NewSubmission, Options};

use utoipa::OpenApi;
use utoipa::openapi::path::{OperationBuilder, ParameterBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, HttpMethod, Ref, Required, ResponseBuilder};

use super::{alerts, reads, usage};

/// What `acts` serves: a path, a summary, and the schema of its body.
const ACTS: [(&str, &str, Option<&str>); 17] = [
    ("/jobs", "Submit a job", Some("NewJobOnNodes")),
    (
        "/submissions",
        "Submit a sweep, or a job with resources, dependencies or replicas",
        Some("NewSubmission"),
    ),
    ("/jobs/{id}/checkpoint", "Have a job save", Some("Options")),
    ("/jobs/{id}/restart", "Save a job, and restart it", Some("Options")),
    ("/jobs/{id}/migrate", "Move a submitted job to another node", Some("Options")),
    ("/jobs/{id}/cancel", "End a job for good", None),
    ("/nodes/{id}/drain", "Move a node's jobs away, and give it no more", None),
    ("/nodes/{id}/undrain", "Give a node jobs again", None),
    ("/nodes/{id}/forget", "Remove a node that is gone for good", None),
    ("/tokens/{id}/revoke", "End one token", None),
    ("/actions/{id}/approve", "Allow an action that awaits an operator", None),
    ("/actions/{id}/reject", "Refuse one", None),
    ("/findings/{id}/true", "Label a finding as right", None),
    ("/findings/{id}/false", "Label it as wrong", None),
    ("/silences", "Quiet some findings for a time", Some("NewSilence")),
    ("/pause", "Stop all automatic action", None),
    ("/unpause", "Resume it, and reset the breaker", None),
];

#[derive(OpenApi)]
#[openapi(
    info(title = "relume", description = "A GET from the collector's own host takes no token. Readers ignore fields and events that they do not know."),
    servers((url = "/api/v1")),
    security(("token" = [])),
    paths(reads::status, reads::nodes, reads::jobs, reads::progress, reads::findings, reads::events, reads::journal, reads::base, reads::explain, reads::timeline, usage::processes, usage::usage, alerts::receive),
    components(schemas(Answer, Options, NewJobOnNodes, NewSubmission, NewSilence)),
)]
struct Document;

fn json(schema: &str) -> Content {
    Content::new(Some(Ref::from_schema_name(schema)))
}

pub async fn document() -> Json<utoipa::openapi::OpenApi> {
    let mut document = Document::openapi();
    let text = || <String as utoipa::PartialSchema>::schema();
    for (path, summary, body) in ACTS {
        let id = ParameterBuilder::new()
            .name("id")
            .parameter_in(ParameterIn::Path)
            .required(Required::True)
            .schema(Some(text()));
        let operation =
            OperationBuilder::new()
                .summary(Some(summary))
                .operation_id(path.rsplit('/').next().map(|verb| verb.replace("jobs", "submit")))
                .parameters(path.contains("{id}").then(|| [id.build()]))
                .request_body(body.map(|schema| {
                    RequestBodyBuilder::new().content("application/json", json(schema)).build()
                }))
                .response(
                    "200",
                    ResponseBuilder::new()
                        .description("It is in the journal")
                        .content("application/json", json("Answer")),
                );
        document.paths.add_path_operation(path, vec![HttpMethod::Post], operation);
    }
    let refusal = ResponseBuilder::new()
        .description("A refusal: 400, 401, 403, 404, 409 or 503")
        .content("text/plain", Content::new(Some(text())))
        .build();
    for operation in
        document.paths.paths.values_mut().flat_map(|item| item.get.iter_mut().chain(&mut item.post))
    {
        operation.responses.responses.insert("default".into(), refusal.clone().into());
    }
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    Json(document)
}
