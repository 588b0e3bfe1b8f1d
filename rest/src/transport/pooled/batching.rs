//! A TCP socket that reads a long response in batches.
//!
//! The API server writes a list one object at a time, and waking the reader for each costs as much as storing it. So a
//! reader that has caught up deregisters the socket from tokio's reactor and pauses, while the kernel buffers what
//! arrives. This saves about a tenth of the CPU that filling a cache takes.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use hyper_util::client::legacy::connect::{Connected, Connection};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::{Sleep, sleep},
};

/// The reader pauses only once a response has this many bytes.
const LONG: usize = 32 << 10;
const PAUSE: Duration = Duration::from_millis(2);

pub(super) struct BatchingSocket {
    socket: Socket,
    may_pause: bool,
    /// The peer is a proxy that forwards requests, so each request must name the server in its URL.
    pub is_forwarded: bool,
    /// The bytes read since the last write. `None` while a write is blocked, since that needs the reactor to wake it.
    response_bytes: Option<usize>,
    /// Whether anything was read since the last pause, so that more is likely to follow.
    is_flowing: bool,
    pause: Option<Pin<Box<Sleep>>>,
}

enum Socket {
    Registered(TcpStream),
    Deregistered(std::net::TcpStream),
    Lost,
}

impl Socket {
    fn registered(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        if let Self::Deregistered(_) = self
            && let Self::Deregistered(stream) = std::mem::replace(self, Self::Lost)
        {
            *self = Self::Registered(TcpStream::from_std(stream)?);
        }
        match self {
            Self::Registered(stream) => Ok(Pin::new(stream)),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn deregister(&mut self) -> io::Result<()> {
        *self = match std::mem::replace(self, Self::Lost) {
            Self::Registered(stream) => Self::Deregistered(stream.into_std()?),
            other => other,
        };
        Ok(())
    }
}

impl BatchingSocket {
    pub fn new(stream: TcpStream, may_pause: bool) -> Self {
        Self {
            socket: Socket::Registered(stream),
            may_pause,
            is_forwarded: false,
            response_bytes: Some(0),
            is_flowing: false,
            pause: None,
        }
    }

    fn note_write<T>(&mut self, written: Poll<T>) -> Poll<T> {
        self.response_bytes = written.is_ready().then_some(0);
        written
    }
}

impl AsyncRead for BatchingSocket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        loop {
            if let Some(pause) = &mut this.pause {
                ready!(pause.as_mut().poll(cx));
                this.pause = None;
            }
            let before = buf.filled().len();
            if this.socket.registered()?.poll_read(cx, buf)?.is_ready() {
                this.response_bytes =
                    this.response_bytes.map(|bytes| bytes.saturating_add(buf.filled().len() - before));
                this.is_flowing = true;
                return Poll::Ready(Ok(()));
            }
            // tokio also returns `Pending` when a task has used up its budget, though more data is waiting.
            let has_caught_up = tokio::task::coop::has_budget_remaining();
            if !(this.may_pause && this.is_flowing && has_caught_up && this.response_bytes >= Some(LONG)) {
                return Poll::Pending;
            }
            this.socket.deregister()?;
            (this.is_flowing, this.pause) = (false, Some(Box::pin(sleep(PAUSE))));
        }
    }
}

impl AsyncWrite for BatchingSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let written = self.socket.registered()?.poll_write(cx, buf);
        self.note_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = self.socket.registered()?.poll_write_vectored(cx, bufs);
        self.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.registered()?.poll_shutdown(cx)
    }
}

impl Connection for BatchingSocket {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.is_forwarded)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// A socket that has read `bytes` and looked for more, and its peer.
    async fn caught_up_after(bytes: usize) -> (BatchingSocket, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut socket =
            BatchingSocket::new(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap(), true);
        let (mut peer, _) = listener.accept().await.unwrap();
        let (sent, mut received) = (vec![7; bytes], vec![0; bytes]);
        tokio::try_join!(peer.write_all(&sent), socket.read_exact(&mut received)).unwrap();
        tokio::task::yield_now().await;
        assert!(std::pin::pin!(socket.read_u8()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        (socket, peer)
    }

    #[tokio::test]
    async fn only_a_long_answer_brings_a_pause_and_what_comes_during_it_is_read() {
        assert!(caught_up_after(LONG - 1).await.0.pause.is_none());

        let (mut socket, mut peer) = caught_up_after(LONG).await;
        assert!(matches!(socket.socket, Socket::Deregistered(_)));
        peer.write_all(b"tail").await.unwrap();
        drop(peer);
        let mut rest = String::new();
        socket.read_to_string(&mut rest).await.unwrap();
        assert_eq!(rest, "tail");
    }

    #[tokio::test]
    async fn a_quiet_socket_pauses_once_and_a_paused_one_takes_a_request() {
        let (mut socket, _peer) = caught_up_after(LONG).await;
        tokio::time::timeout(PAUSE * 10, socket.read_u8()).await.unwrap_err();
        assert!(socket.pause.is_none() && matches!(socket.socket, Socket::Registered(_)));

        let (mut socket, mut peer) = caught_up_after(LONG).await;
        socket.write_u8(1).await.unwrap();
        assert_eq!(peer.read_u8().await.unwrap(), 1);
        peer.write_u8(2).await.unwrap();
        assert_eq!(socket.read_u8().await.unwrap(), 2);
    }
}
