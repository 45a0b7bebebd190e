//! The makers of the graphics cards in the machine, whether or not they have a driver.

use super::kernel_files::read_text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
}

/// One for each display or 3D controller of these makers on the PCI bus.
pub fn gpu_vendors() -> Vec<Vendor> {
    let devices = super::made_up_root()
        .unwrap_or("/".into())
        .join("sys/bus/pci/devices")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    let vendor = |device: std::fs::DirEntry| match read_text(device.path().join("vendor")).trim() {
        _ if !read_text(device.path().join("class")).starts_with("0x03") => None,
        "0x10de" => Some(Vendor::Nvidia),
        "0x1002" => Some(Vendor::Amd),
        _ => None,
    };
    devices.filter_map(vendor).collect()
}
