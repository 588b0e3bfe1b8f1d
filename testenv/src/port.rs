//! Reserves a loopback port for a server, so that tests which start servers at the same time do not collide.

use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpSocket;

use crate::{Result, error::Context};

/// A loopback port that stays reserved for one server, across the server's restarts.
///
/// Linux never hands out a bound port as a free one. It still lets a server listen there, if both sockets have
/// `SO_REUSEADDR` and the reserving socket does not listen. Other systems would refuse the server, so there the socket
/// is closed, and the port is only known to have been free.
pub(crate) struct Port {
    pub(crate) address: SocketAddr,
    _reservation: Option<TcpSocket>,
}

impl Port {
    pub(crate) fn reserve() -> Result<Self> {
        let reserve = || {
            let socket = TcpSocket::new_v4()?;
            socket.set_reuseaddr(true)?;
            socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
            let address = socket.local_addr()?;
            std::io::Result::Ok(Self { address, _reservation: cfg!(target_os = "linux").then_some(socket) })
        };
        reserve().cannot("reserve a loopback port")
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{collections::HashSet, net::TcpListener};

    use super::*;

    #[test]
    fn a_reserved_port_is_given_to_nobody_else_but_can_be_listened_on() {
        // Without the reservation, 500 draws from the ephemeral range would almost surely repeat one.
        let ports: Vec<_> = (0..500).map(|_| Port::reserve().unwrap()).collect();
        assert_eq!(ports.iter().map(|port| port.address).collect::<HashSet<_>>().len(), 500);
        TcpListener::bind(ports[0].address).unwrap();
    }
}
