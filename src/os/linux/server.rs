//! What a network server needs: the signals that ask it to stop, and a time limit for clients that do not read.

use std::io;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::select;
use socket2::Socket;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Catches the requests to stop, which would otherwise end the process: Ctrl-C, and a service manager's SIGTERM.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    /// It must be called within a tokio runtime.
    pub fn new() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    /// Waits for the next request to stop.
    pub async fn next(&mut self) {
        select(pin!(self.terminate.recv()), pin!(self.interrupt.recv())).await;
    }
}

/// Makes the system close a TCP connection whose peer has accepted none of the pending data for `timeout`.
pub fn set_send_timeout(socket: &Socket, timeout: Duration) -> io::Result<()> {
    socket.set_tcp_user_timeout(Some(timeout))
}
