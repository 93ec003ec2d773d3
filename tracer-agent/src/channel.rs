//! The socket between pltrace and an agent. It keeps messages whole, so any thread can send one without a lock.

use alloc::vec::Vec;
use core::mem::MaybeUninit;

use rustix::buffer::spare_capacity;
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, IoSlice, IoSliceMut, Result, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Channel(pub OwnedFd);

pub fn socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
}

impl Channel {
    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        self.send_with(message, None, SendFlags::empty())
    }

    pub fn send_with(
        &self,
        message: &impl Serialize,
        file: Option<BorrowedFd>,
        flags: SendFlags,
    ) -> Result<()> {
        let bytes = postcard::to_allocvec(message).map_err(|_| Errno::INVAL)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        retry_on_intr(|| {
            net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, flags | SendFlags::NOSIGNAL)
        })
        .map(drop)
    }

    /// Fails with `PIPE` once the other side has closed it.
    pub fn receive<T: DeserializeOwned>(&self, flags: RecvFlags) -> Result<(T, Option<OwnedFd>)> {
        self.receive_within(flags, &mut { usize::MAX })
    }

    /// Takes the message's length from a budget.
    pub fn receive_within<T: DeserializeOwned>(
        &self,
        flags: RecvFlags,
        budget: &mut usize,
    ) -> Result<(T, Option<OwnedFd>)> {
        let mut bytes = Vec::with_capacity(1);
        let peek =
            || net::recv(&self.0, spare_capacity(&mut bytes), flags | RecvFlags::PEEK | RecvFlags::TRUNC);
        let (_, length) = retry_on_intr(peek)?;
        *budget = budget.checked_sub(length).ok_or(Errno::MSGSIZE)?;
        bytes.resize(length, 0);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        if net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?.bytes == 0 {
            return Err(Errno::PIPE);
        }
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok((postcard::from_bytes(&bytes).map_err(|_| Errno::PROTO)?, file))
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
