//! The routes, and the way from a request's body to its answer.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::Server;
use super::error::ApiError;
use super::openai::{Chat, Completion, Dialect, Field, Responses};
use super::worker::{self, Listener, Stop, Update};

const MOST_BODY_BYTES: usize = 16 << 20;
/// A request has its place in the queue while its body comes.
const BODY_PATIENCE: Duration = Duration::from_secs(60);

type Shared = State<Arc<Server>>;

pub fn router(server: Arc<Server>) -> Router {
    let refuse = |status, code, message| move || async move { ApiError::new(status, code, message) };
    Router::new()
        .route(Chat::ROUTE, post(answer::<Chat>))
        .route(Completion::ROUTE, post(answer::<Completion>))
        .route(Responses::ROUTE, post(answer::<Responses>))
        .route(
            "/v1/models",
            get(async |State(server): Shared| Json(json!({"object": "list", "data": [model(&server)]}))),
        )
        .route("/v1/models/{*name}", get(async |State(server): Shared| Json(model(&server))))
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .fallback(refuse(
            StatusCode::NOT_FOUND,
            "unknown_url",
            "there is no such route; the API is under /v1",
        ))
        .method_not_allowed_fallback(refuse(
            StatusCode::METHOD_NOT_ALLOWED,
            "invalid_method",
            "the route takes another method",
        ))
        .layer(DefaultBodyLimit::max(MOST_BODY_BYTES))
        .with_state(server)
}

/// Clients look for the context under three names.
fn model(server: &Server) -> Value {
    let info = server.model.info();
    json!({
        "id": server.name, "object": "model", "created": 0, "owned_by": "phobos",
        "context_length": info.context, "max_model_len": info.context,
        "meta": {"n_ctx": info.context, "n_ctx_train": info.trained_context},
    })
}

async fn metrics(State(server): Shared) -> impl IntoResponse {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], server.activity.metrics(&server.model))
}

fn lost() -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", "the request's thread has failed")
}

async fn answer<D: Dialect>(State(server): Shared, request: Request) -> Result<Response, ApiError> {
    let (mut dialect, streams, mut listener) = start::<D>(&server, request).await?;
    if !streams {
        loop {
            match listener.next().await.ok_or_else(lost)? {
                Update::Failed(error) => return Err(error),
                Update::Ended(tokens) => return Ok(Json(dialect.whole(tokens)).into_response()),
                update => dialect.tell(update, &mut Vec::new()),
            }
        }
    }

    let first = match listener.next().await.ok_or_else(lost)? {
        Update::Failed(error) => return Err(error),
        update => update,
    };
    let updates = stream::iter([first]).chain(listener);
    let events = updates.flat_map(move |update| {
        let mut events = Vec::new();
        dialect.tell(update, &mut events);
        stream::iter(events).map(Ok::<_, Infallible>)
    });
    let events = Sse::new(events).keep_alive(KeepAlive::new().interval(server.keep_alive));
    // nginx would hold the events back.
    Ok(([("x-accel-buffering", "no")], events).into_response())
}

/// Reads a request and sets it to work. Returns how to answer it, and whether in a stream.
async fn start<D: Dialect>(server: &Arc<Server>, request: Request) -> Result<(D, bool, Listener), ApiError> {
    let entry = server.activity.enter(D::ROUTE);
    let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", "the server's queue is full");
    let place =
        server.places.clone().try_acquire_owned().map_err(full).inspect_err(|error| entry.fail(error))?;
    let body = read_body(request).await.inspect_err(|error| entry.fail(error))?;

    let ((worker, listener), (read, reading), server) =
        (worker::channel(), oneshot::channel(), server.clone());
    tokio::task::spawn_blocking(move || {
        let (body, job) = match parse::<D>(&body, &server) {
            Ok((body, job, dialect, streams)) => {
                read.send(Ok((dialect, streams))).map(|()| (body, job)).ok()?
            }
            Err(error) => {
                entry.fail(&error);
                return read.send(Err(error)).ok();
            }
        };
        let body = server.recording.is_some().then_some(body);
        let last = match worker.run(&server, &job, &entry) {
            Ok(tokens) => {
                entry.succeed();
                server
                    .recording
                    .iter()
                    .zip(body)
                    .for_each(|(recording, body)| recording.add(D::ROUTE, body, tokens));
                Update::Ended(tokens)
            }
            Err(Stop::Failed(error)) => {
                entry.fail(&error);
                Update::Failed(error)
            }
            Err(Stop::ClientLeft) => return None,
        };
        // First, so that a client's next request finds the place free.
        drop((entry, place));
        worker.send(last).ok()
    });
    let (dialect, streams) = reading.await.map_err(|_| lost())??;
    Ok((dialect, streams, listener))
}

async fn read_body(request: Request) -> Result<Bytes, ApiError> {
    match tokio::time::timeout(BODY_PATIENCE, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(refusal)) if refusal.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            let message = format!("a request may have at most {} MiB", MOST_BODY_BYTES >> 20);
            Err(ApiError::new(refusal.status(), "request_too_large", message))
        }
        Ok(Err(refusal)) => Err(ApiError::new(refusal.status(), "invalid_body", refusal.body_text())),
        Err(_) => {
            Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the request's body did not come"))
        }
    }
}

fn parse<D: Dialect>(body: &[u8], server: &Server) -> Result<(Value, worker::Job, D, bool), ApiError> {
    // A file that curl sends may start with a byte order mark.
    let body = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body));
    let invalid = |cause: String| {
        ApiError::new(
            StatusCode::BAD_REQUEST,
            "invalid_json",
            format!("the body must be a JSON object: {cause}"),
        )
    };
    let body = Value::Object(body.map_err(|error| invalid(error.to_string()))?);
    let request = Field::root(&body);
    let (streams, (job, dialect)) =
        (request.get("stream").optional()?.unwrap_or(false), D::read(&request, server)?);
    Ok((body, job, dialect, streams))
}
