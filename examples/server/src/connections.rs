//! Accepts connections, and closes those that stall.

use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, Sleep, sleep, timeout_at};

/// A connection this new is not closed for being idle, since its first request may be on the way.
const GRACE: Duration = Duration::from_secs(1);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub struct Connections {
    router: Router,
    /// For a request's headers, counted from the last answer, and for a write that makes no progress.
    timeout: Duration,
    /// Tells each open connection to close once it has no request.
    closing: watch::Sender<()>,
}

impl Connections {
    pub fn new(router: Router, timeout: Duration) -> Connections {
        Connections { router, timeout, closing: watch::Sender::new(()) }
    }

    /// Never returns. Dropping the future closes the port.
    pub async fn accept(&self, listener: TcpListener) {
        let mut warned = None::<Instant>;
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let closing = self.closing.subscribe();
                    tokio::spawn(serve(stream, peer, self.router.clone(), self.timeout, closing));
                }
                Err(error)
                    if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                // File descriptors or socket buffers have run out.
                Err(error) => {
                    if warned.is_none_or(|warned| warned.elapsed() > WARNING_INTERVAL) {
                        let open = self.closing.receiver_count();
                        log::warn!(
                            "cannot accept a connection beside {open} others, so idle ones are closed: {error}"
                        );
                        warned = Some(Instant::now());
                    }
                    self.closing.send_replace(());
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }

    /// Returns when every request that has come is answered.
    pub async fn drain(&self) {
        self.closing.send_replace(());
        self.closing.closed().await;
    }
}

/// A connection's errors are its client's to report.
async fn serve(
    stream: TcpStream,
    peer: SocketAddr,
    router: Router,
    timeout: Duration,
    mut closing: watch::Receiver<()>,
) {
    // Otherwise a token waits for the one before it to be acknowledged.
    _ = stream.set_nodelay(true);
    let (opened, has_request, router) =
        (Instant::now(), AtomicBool::new(false), TowerToHyperService::new(router));
    let service = service_fn(|mut request| {
        has_request.store(true, Ordering::Relaxed);
        request.extensions_mut().insert(ConnectInfo(peer));
        router.call(request)
    });
    let socket = TokioIo::new(Socket { stream, timeout, stalled: None });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(timeout);
    let mut connection = pin!(builder.serve_connection(socket, service));
    tokio::select! {
        _ = &mut connection => return,
        _ = closing.changed() => {}
    }
    if !has_request.load(Ordering::Relaxed) && timeout_at(opened + GRACE, &mut connection).await.is_ok() {
        return;
    }
    // hyper's shutdown would wait for the rest of a first request's headers.
    if has_request.load(Ordering::Relaxed) {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}

/// A stream whose writes fail once its peer has taken nothing for `timeout`.
struct Socket {
    stream: TcpStream,
    timeout: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Socket { stream, timeout, stalled } = &mut *self;
        if let Poll::Ready(written) = Pin::new(stream).poll_write_vectored(context, slices) {
            *stalled = None;
            return Poll::Ready(written);
        }
        ready!(stalled.get_or_insert_with(|| Box::pin(sleep(*timeout))).as_mut().poll(context));
        Poll::Ready(Err(ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
