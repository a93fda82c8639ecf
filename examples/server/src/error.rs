//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use phobos_nn::Error;
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    /// Unlike the message, this quotes nothing of the request, so it may be logged.
    pub code: &'static str,
    pub message: String,
    pub param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> ApiError {
        ApiError { status, code, message: message.into(), param: None }
    }

    pub fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> ApiError {
        let (status, code) = match error {
            Error::ContextExceeded { .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded"),
            Error::InvalidArgument(_) => (StatusCode::BAD_REQUEST, "invalid_value"),
            Error::Unsupported(_) => (StatusCode::BAD_REQUEST, "unsupported_value"),
            // The whole message has the model's path, which is no business of the client's.
            Error::Template { cause, .. } => {
                return ApiError::new(
                    StatusCode::BAD_REQUEST,
                    "chat_template",
                    format!("chat template: {cause}"),
                );
            }
            Error::OutOfDeviceMemory { .. } | Error::OutOfHostMemory { .. } => {
                (StatusCode::SERVICE_UNAVAILABLE, "out_of_memory")
            }
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "server_error"),
        };
        ApiError::new(status, code, error.to_string())
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let will_pass =
            matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        (self.status, will_pass.then_some([(header::RETRY_AFTER, "1")]), Json(self.json())).into_response()
    }
}
