//! Who may talk to the server, and which requests may share what it keeps.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::Router;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use ring::digest::{Context, SHA256};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use super::error::ApiError;
use crate::Access;

/// Where a proxy names the client that it speaks for.
const FORWARDING_HEADERS: [&str; 3] = ["x-forwarded-for", "x-real-ip", "forwarded"];

/// Requests share cached prefixes and stored responses only within one scope, which is a digest of their API key,
/// their client's address and their `cache_salt`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Scope([u8; 32]);

impl Scope {
    /// A scope that is apart from this one, and from those of all other `parts`.
    pub fn narrowed(self, part: impl AsRef<[u8]>) -> Scope {
        let mut digest = Context::new(&SHA256);
        digest.update(&self.0);
        digest.update(part.as_ref());
        Scope(digest.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    pub fn salt(&self) -> &[u8] {
        &self.0
    }
}

pub struct Guard {
    cors: Vec<HeaderValue>,
    allow_host: Vec<String>,
    is_on_loopback: bool,
    /// Digests, so that the time that a comparison takes says nothing of a key.
    keys: Vec<Scope>,
}

impl Guard {
    /// For a server that listens on `address`.
    pub fn new(access: &Access, address: SocketAddr) -> Guard {
        let keys = Vec::from_iter(access.api_keys.iter().map(|key| Scope::default().narrowed(key)));
        let is_on_loopback = address.ip().to_canonical().is_loopback();
        if !is_on_loopback && keys.is_empty() {
            log::warn!("anyone who can reach {address} may use the model: --api-key prevents that");
        }
        Guard { cors: access.origins.clone(), allow_host: access.hosts.clone(), is_on_loopback, keys }
    }

    /// Requests that pass have their [`Scope`] as an extension.
    pub fn protect(self, router: Router) -> Router {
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

    /// `None` if the key is missing or wrong.
    fn scope(&self, headers: &HeaderMap, peer: IpAddr) -> Option<Scope> {
        let mut scope = Scope::default();
        if !self.keys.is_empty() {
            let (scheme, key) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            let given = scope.narrowed(key);
            scope = (scheme.eq_ignore_ascii_case("bearer") && self.keys.contains(&given)).then_some(given)?;
        }
        // These headers only divide the peer's own scope, so one that is forged reaches no other peer's.
        let forwarded = FORWARDING_HEADERS.into_iter().flat_map(|name| {
            headers.get_all(name).into_iter().map(move |value| [name.as_bytes(), value.as_bytes()])
        });
        Some(forwarded.flatten().fold(scope.narrowed(peer.to_canonical().to_string()), Scope::narrowed))
    }
}

async fn check(
    State(guard): State<Arc<Guard>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let headers = request.headers();
    let (status, code, message) = if !guard.allows_host(headers.get(header::HOST)) {
        (StatusCode::FORBIDDEN, "host_not_allowed", "this Host is not the server's: --allow-host adds one")
    } else if headers.get(header::ORIGIN).is_some_and(|origin| !guard.allows_origin(origin)) {
        // A browser sends some requests whether or not it will show the page their answers.
        (StatusCode::FORBIDDEN, "origin_not_allowed", "this Origin may not use the server: --cors adds one")
    } else if request.uri().path() == "/health" {
        return Ok(next.run(request).await);
    } else if let Some(scope) = guard.scope(headers, peer.ip()) {
        request.extensions_mut().insert(scope);
        return Ok(next.run(request).await);
    } else {
        (StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong")
    };
    Err(ApiError::new(status, code, message))
}
