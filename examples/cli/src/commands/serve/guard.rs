//! Who may talk to the server.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use clap::builder::NonEmptyStringValueParser;
use ring::digest::{SHA256, digest};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::error::ApiError;

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct Guard {
    /// Require this bearer token, on all routes but /health
    #[arg(long, value_name = "KEY", env = "PHOBOS_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let web pages from this origin, such as http://localhost:3000, or * for all, use the server; repeatable
    #[arg(long, value_name = "ORIGIN")]
    cors: Vec<HeaderValue>,
    /// On loopback, also answer to this Host, as a proxy may pass it on; repeatable
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    #[arg(skip)]
    is_on_loopback: bool,
}

impl Guard {
    pub fn protect(mut self, router: Router, address: SocketAddr) -> Router {
        self.is_on_loopback = address.ip().to_canonical().is_loopback();
        if !self.is_on_loopback && self.api_key.is_none() {
            log::warn!("anyone who can reach {address} may use the model: --api-key prevents that");
        }
        let guard = Arc::new(self);
        let router = router.layer(middleware::from_fn_with_state(guard.clone(), check));
        if guard.cors.is_empty() {
            return router;
        }
        // Outermost, since a browser's preflight carries no key.
        let origins = AllowOrigin::predicate(move |origin, _| guard.allows_origin(origin));
        let cors = CorsLayer::new().allow_origin(origins).allow_methods(Any);
        router.layer(cors.allow_headers(AllowHeaders::mirror_request()))
    }

    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        self.cors.iter().any(|allowed| allowed == "*" || allowed == origin)
    }

    /// A page can point its own domain at loopback, and is then no other origin to the browser.
    fn allows_host(&self, host: Option<&HeaderValue>) -> bool {
        let is_known = |authority: Authority| {
            let name = authority.host().trim_matches(['[', ']']);
            let mut names = self.allow_host.iter().map(String::as_str).chain(["localhost"]);
            name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
                || names.any(|known| known.eq_ignore_ascii_case(name))
        };
        !self.is_on_loopback
            || host.and_then(|host| Authority::try_from(host.as_bytes()).ok()).is_some_and(is_known)
    }

    /// Compares digests, so that the time taken says nothing of the key.
    fn allows_key(&self, authorization: Option<&HeaderValue>) -> bool {
        let given = authorization.and_then(|value| value.to_str().ok()?.split_once(' '));
        let given =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map_or("", |(_, key)| key);
        let hash = |key: &str| digest(&SHA256, key.as_bytes());
        self.api_key.as_ref().is_none_or(|key| hash(key).as_ref() == hash(given).as_ref())
    }
}

async fn check(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Result<Response, ApiError> {
    let headers = request.headers();
    let (status, code, message) = if !guard.allows_host(headers.get(header::HOST)) {
        (StatusCode::FORBIDDEN, "host_not_allowed", "this Host is not the server's: --allow-host adds one")
    } else if headers.get(header::ORIGIN).is_some_and(|origin| !guard.allows_origin(origin)) {
        // A browser sends some requests whether or not it will show the page their answers.
        (StatusCode::FORBIDDEN, "origin_not_allowed", "this Origin may not use the server: --cors adds one")
    } else if request.uri().path() != "/health" && !guard.allows_key(headers.get(header::AUTHORIZATION)) {
        (StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong")
    } else {
        return Ok(next.run(request).await);
    };
    Err(ApiError::new(status, code, message))
}
