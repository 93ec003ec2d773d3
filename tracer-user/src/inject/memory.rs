//! One address space. It is never that of another program, even after an `exec`.

use std::fs::File;
use std::io::IoSlice;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use bytemuck::{NoUninit, Pod};
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;

use crate::target::Process;

pub struct Memory {
    file: File,
    thread: u32,
}

impl Memory {
    pub fn of(thread: u32) -> Result<Self> {
        let file = File::options().read(true).write(true).open(format!("/proc/{thread}/mem"));
        Ok(Self { file: file.context("cannot open its memory")?, thread })
    }

    /// As many of the bytes as are mapped.
    pub fn read_some(&self, address: u64, bytes: &mut [u8]) -> usize {
        self.file.read_at(bytes, address).unwrap_or_default()
    }

    pub fn read_all<T: Pod>(&self, address: u64, count: usize) -> Result<Vec<T>> {
        let mut items = vec![T::zeroed(); count];
        let outcome = self.file.read_exact_at(bytemuck::cast_slice_mut(&mut items), address);
        outcome.with_context(|| format!("cannot read its memory at {address:#x}")).map(|()| items)
    }

    pub fn read<T: Pod>(&self, address: u64) -> Result<T> {
        Ok(self.read_all(address, 1)?[0])
    }

    /// This works on code too, which then gets a private copy of its page.
    pub fn write_all(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.file
            .write_all_at(bytes, address)
            .with_context(|| format!("cannot write its memory at {address:#x}"))
    }

    /// Writes only where the program itself could.
    pub fn store(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // That it can be read shows that the id still means this address space.
        self.read::<u8>(address)?;
        let place = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let thread = Pid::from_raw(Process::living_thread(self.thread)? as i32);
        process_vm_writev(thread, &[IoSlice::new(bytes)], &place)
            .map(drop)
            .with_context(|| format!("cannot write its memory at {address:#x}"))
    }

    pub fn write(&self, address: u64, value: impl NoUninit) -> Result<()> {
        self.write_all(address, bytemuck::bytes_of(&value))
    }
}
