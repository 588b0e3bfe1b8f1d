//! As much of SPDY/3.1 as it takes to answer one exec, which the API server forwards to a kubelet in that protocol.
//!
//! The client opens its streams in a fixed order, so their compressed headers need not be read.

use std::io;

use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::ExecAnswer;

/// The first word of a control frame. That of a data frame is the id of its stream.
const SYN_STREAM: u32 = 0x8003_0001;
const SYN_REPLY: u32 = 0x8003_0002;
const PING: u32 = 0x8003_0006;
/// The flag of a stream's last frame.
const FIN: u32 = 1 << 24;
/// All of a connection's headers form one zlib stream, which starts with these bytes.
const ZLIB_START: [u8; 2] = [0x78, 0x01];
/// A count of zero headers in an uncompressed block, and then the empty block that flushes it.
const NO_HEADERS: [u8; 14] = [0, 4, 0, 0xfb, 0xff, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

/// The streams that the client opens, in this order, after the one for the command's status.
pub(super) struct Wanted {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
}

/// Reads the whole standard input, passes it to `run`, and sends the answer.
pub(super) async fn serve_exec(
    mut connection: impl AsyncRead + AsyncWrite + Unpin,
    wanted: Wanted,
    run: impl FnOnce(Vec<u8>) -> ExecAnswer,
) -> io::Result<()> {
    let count =
        1 + [wanted.stdin, wanted.stdout, wanted.stderr].into_iter().filter(|is_wanted| *is_wanted).count();
    let (mut streams, mut stdin, mut awaits_stdin) = (Vec::new(), Vec::new(), wanted.stdin);
    while streams.len() < count || awaits_stdin {
        let (kind, flags_and_length) = (connection.read_u32().await?, connection.read_u32().await?);
        let mut data = vec![0; (flags_and_length % FIN) as usize];
        connection.read_exact(&mut data).await?;
        match (kind, data.first_chunk()) {
            (SYN_STREAM, Some(id)) => {
                let start: &[u8] = if streams.is_empty() { &ZLIB_START } else { &[] };
                send(&mut connection, SYN_REPLY, 0, &[id, start, &NO_HEADERS].concat()).await?;
                streams.push(u32::from_be_bytes(*id));
            }
            (PING, _) => send(&mut connection, PING, 0, &data).await?,
            (stream, _) if streams.get(1) == Some(&stream) => {
                stdin.extend(data);
                awaits_stdin &= flags_and_length & FIN == 0;
            }
            _ => {}
        }
    }

    let answer = run(stdin);
    let status = match answer.exit_code {
        0 => json!({ "status": "Success" }),
        code => json!({
            "status": "Failure", "reason": "NonZeroExitCode",
            "details": { "causes": [{ "reason": "ExitCode", "message": code.to_string() }] },
        }),
    };
    let outputs = [
        Some(status.to_string().into_bytes()),
        wanted.stdin.then(Vec::new),
        wanted.stdout.then_some(answer.stdout),
        wanted.stderr.then_some(answer.stderr),
    ];
    let outputs: Vec<_> = streams.into_iter().zip(outputs.into_iter().flatten()).collect();
    for (stream, output) in outputs.into_iter().rev() {
        for chunk in output.chunks(32 << 10) {
            send(&mut connection, stream, 0, chunk).await?;
        }
        send(&mut connection, stream, FIN, &[]).await?;
    }
    // Closing first could discard what the client has not read yet.
    tokio::io::copy(&mut connection, &mut tokio::io::sink()).await.map(drop)
}

async fn send(
    connection: &mut (impl AsyncWrite + Unpin),
    kind: u32,
    flags: u32,
    data: &[u8],
) -> io::Result<()> {
    connection
        .write_all(&[&kind.to_be_bytes(), &(flags | data.len() as u32).to_be_bytes(), data].concat())
        .await?;
    connection.flush().await
}
