//! The socket, its connections, and the two threads: one for HTTP and one for the images.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io, thread};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time;

use super::guard::Guard;
use super::limits::{CONNECTIONS, HEADERS_TIME};
use super::models::Models;
use super::options::{ServerEvent, ServerOptions};
use super::queue::Queue;
use super::routes::router;
use super::state::State;
use super::worker::Worker;
use crate::{Cancel, Error, Pipeline, Result};

/// How often an idle server looks whether it is to stop.
const LOOK: Duration = Duration::from_millis(100);
/// How long a finished connection waits for its client to close it.
const LINGER: Duration = Duration::from_secs(10);
/// For parsing bodies, opening models and reading the gallery.
const HELPER_THREADS: usize = 8;

/// A socket that is bound, and not yet served.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    guard: Guard,
    options: ServerOptions,
}

impl Server {
    /// It needs no model, so a wrong address is refused before one is fetched or opened.
    ///
    /// # Errors
    /// [`Error::Setting`], if the address cannot be used, or is not loopback and there is no key.
    pub fn bind(options: ServerOptions) -> Result<Self> {
        let host = options.host.trim_matches(['[', ']']);
        let port = options.port;
        let cannot_listen = |error: io::Error| {
            let is_taken = error.kind() == io::ErrorKind::AddrInUse;
            Error::Setting {
                name: if is_taken { "port" } else { "host" },
                problem: format!("cannot listen on port {port} of {host}: {error}"),
            }
        };
        let addresses = (host, port).to_socket_addrs().map_err(cannot_listen)?;
        let mut addresses: Vec<_> = addresses.collect();
        // `localhost` is both, and some clients try only IPv4.
        addresses.sort_by_key(SocketAddr::is_ipv6);
        let hosts: Vec<_> = addresses.iter().map(SocketAddr::ip).collect();
        let guard = Guard::new(&options, &hosts)?;

        let listener = TcpListener::bind(&addresses[..]).map_err(cannot_listen)?;
        listener.set_nonblocking(true).map_err(cannot_listen)?;
        Ok(Self {
            address: listener.local_addr().map_err(cannot_listen)?,
            listener,
            guard,
            options,
        })
    }

    /// Where it listens, with the port that the system chose for 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What to open in a browser on this machine.
    pub fn url(&self) -> String {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(match address {
                SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            });
        }
        format!("http://{address}")
    }

    /// Serves until `stop` is set.
    ///
    /// `default` is the model for a request that names none of the list. The others are those in the
    /// store and in its [folders](crate::ModelFiles::all_folders), and they open on its runtime.
    pub fn run(
        self,
        default: Pipeline,
        stop: &Cancel,
        mut observer: impl FnMut(ServerEvent<'_>) + Send,
    ) -> Result<()> {
        self.serve(default, stop, &mut observer)
            .map_err(|error| Error::Output(format!("cannot start the server: {error}")))
    }

    fn serve(
        self,
        default: Pipeline,
        stop: &Cancel,
        observer: &mut (dyn FnMut(ServerEvent<'_>) + Send),
    ) -> io::Result<()> {
        let state = Arc::new(State {
            guard: self.guard,
            models: Models::new(default, self.options.precision),
            queue: Arc::new(Queue::new(self.options.queue)),
            checkpoint: Mutex::default(),
            thumbnails: Arc::new(Semaphore::new(1)),
            options: self.options,
        });
        let mut worker = Worker {
            queue: &state.queue,
            models: &state.models,
            output_folder: &state.options.output_folder,
            observer,
            hashed: Vec::new(),
        };
        let router = router(state.clone());
        let http = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(HELPER_THREADS)
            .enable_all()
            .build()?;
        thread::scope(|scope| {
            // As much as a main thread has, on which the same code runs for the command.
            let builder = thread::Builder::new().stack_size(8 << 20);
            builder.spawn_scoped(scope, || worker.work())?;
            let outcome = http.block_on(accept(self.listener, router, stop));
            state.queue.close();
            outcome
        })
    }
}

async fn accept(listener: TcpListener, router: Router, stop: &Cancel) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let connections = Arc::new(Semaphore::new(CONNECTIONS));
    while !stop.is_cancelled() {
        let next = async {
            let permit = connections.clone().acquire_owned().await;
            (permit, listener.accept().await)
        };
        let (permit, stream) = match time::timeout(LOOK, next).await {
            Ok((permit, Ok((stream, _)))) => (permit, stream),
            // The client has left already, or the process has no file to spare for now.
            Ok((_, Err(_))) => {
                time::sleep(LOOK).await;
                continue;
            }
            Err(_) => continue,
        };
        let router = router.clone();
        tokio::spawn(async move {
            converse(stream, router).await;
            drop(permit);
        });
    }
    Ok(())
}

/// Answers one connection's calls. Its errors are its client's to see.
async fn converse(mut stream: TcpStream, router: Router) {
    // An event is to leave at once, however small.
    let _ = stream.set_nodelay(true);
    // When the client hangs up, hyper drops its call, and with that its ticket.
    let _ = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADERS_TIME)
        .serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router))
        .await;
    let _ = time::timeout(LINGER, discard_the_rest(&stream)).await;
}

/// A refusal may come before its body is read. Most clients send all of that before they read a reply,
/// and would see only a broken connection if it were closed under them.
async fn discard_the_rest(stream: &TcpStream) -> io::Result<()> {
    let mut discarded = vec![0; 1 << 16];
    loop {
        stream.readable().await?;
        match stream.try_read(&mut discarded) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => tokio::task::yield_now().await,
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
