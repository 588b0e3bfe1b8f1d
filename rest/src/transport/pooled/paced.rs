//! A socket that takes a long answer in batches.
//!
//! The server writes a list one object at a time, and to be woken for each costs as much as to store it. So a reader
//! that has caught up leaves the reactor for a moment, and the kernel gathers what comes meanwhile.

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

/// An answer of fewer bytes brings no nap.
const LONG: usize = 32 << 10;
const NAP: Duration = Duration::from_millis(2);

pub(super) struct Paced {
    socket: Socket,
    may_nap: bool,
    /// The peer is a proxy that forwards requests, so each request must name the server in its URL.
    pub is_forwarded: bool,
    /// The bytes read since the last write. None while a write waits, which only the reactor can end.
    answered: Option<usize>,
    /// Something was read since the last nap, so more is likely to follow.
    is_flowing: bool,
    nap: Option<Pin<Box<Sleep>>>,
}

enum Socket {
    Watched(TcpStream),
    Unwatched(std::net::TcpStream),
    Lost,
}

impl Socket {
    fn watched(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        if let Self::Unwatched(_) = self
            && let Self::Unwatched(stream) = std::mem::replace(self, Self::Lost)
        {
            *self = Self::Watched(TcpStream::from_std(stream)?);
        }
        match self {
            Self::Watched(stream) => Ok(Pin::new(stream)),
            _ => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn unwatch(&mut self) -> io::Result<()> {
        *self = match std::mem::replace(self, Self::Lost) {
            Self::Watched(stream) => Self::Unwatched(stream.into_std()?),
            other => other,
        };
        Ok(())
    }
}

impl Paced {
    pub fn new(stream: TcpStream, may_nap: bool) -> Self {
        Self {
            socket: Socket::Watched(stream),
            may_nap,
            is_forwarded: false,
            answered: Some(0),
            is_flowing: false,
            nap: None,
        }
    }

    fn note_write<T>(&mut self, written: Poll<T>) -> Poll<T> {
        self.answered = written.is_ready().then_some(0);
        written
    }
}

impl AsyncRead for Paced {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        loop {
            if let Some(nap) = &mut this.nap {
                ready!(nap.as_mut().poll(cx));
                this.nap = None;
            }
            let before = buf.filled().len();
            if this.socket.watched()?.poll_read(cx, buf)?.is_ready() {
                this.answered = this.answered.map(|bytes| bytes.saturating_add(buf.filled().len() - before));
                this.is_flowing = true;
                return Poll::Ready(Ok(()));
            }
            // A task that has only used up its turn has not caught up.
            let has_caught_up = tokio::task::coop::has_budget_remaining();
            if !(this.may_nap && this.is_flowing && has_caught_up && this.answered >= Some(LONG)) {
                return Poll::Pending;
            }
            this.socket.unwatch()?;
            (this.is_flowing, this.nap) = (false, Some(Box::pin(sleep(NAP))));
        }
    }
}

impl AsyncWrite for Paced {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let written = self.socket.watched()?.poll_write(cx, buf);
        self.note_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = self.socket.watched()?.poll_write_vectored(cx, bufs);
        self.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.watched()?.poll_shutdown(cx)
    }
}

impl Connection for Paced {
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
    async fn caught_up_after(bytes: usize) -> (Paced, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut ours = Paced::new(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap(), true);
        let (mut theirs, _) = listener.accept().await.unwrap();
        let (sent, mut received) = (vec![7; bytes], vec![0; bytes]);
        tokio::try_join!(theirs.write_all(&sent), ours.read_exact(&mut received)).unwrap();
        tokio::task::yield_now().await;
        assert!(std::pin::pin!(ours.read_u8()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        (ours, theirs)
    }

    #[tokio::test]
    async fn only_a_long_answer_brings_a_nap_and_what_comes_during_it_is_read() {
        assert!(caught_up_after(LONG - 1).await.0.nap.is_none());

        let (mut ours, mut theirs) = caught_up_after(LONG).await;
        assert!(matches!(ours.socket, Socket::Unwatched(_)));
        theirs.write_all(b"tail").await.unwrap();
        drop(theirs);
        let mut rest = String::new();
        ours.read_to_string(&mut rest).await.unwrap();
        assert_eq!(rest, "tail");
    }

    #[tokio::test]
    async fn a_quiet_socket_naps_once_and_a_napping_one_takes_a_request() {
        let (mut ours, _theirs) = caught_up_after(LONG).await;
        tokio::time::timeout(NAP * 10, ours.read_u8()).await.unwrap_err();
        assert!(ours.nap.is_none() && matches!(ours.socket, Socket::Watched(_)));

        let (mut ours, mut theirs) = caught_up_after(LONG).await;
        ours.write_u8(1).await.unwrap();
        assert_eq!(theirs.read_u8().await.unwrap(), 1);
        theirs.write_u8(2).await.unwrap();
        assert_eq!(ours.read_u8().await.unwrap(), 2);
    }
}
