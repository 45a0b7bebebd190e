//! NumPy's `.npy` format, as far as logits and traces need it: little-endian arrays in C order.

const MAGIC: &[u8] = b"\x93NUMPY";
const ALIGNMENT: usize = 64;

pub const FLOAT32: &str = "<f4";
pub const UINT16: &str = "<u2";

/// The header of an array with at least two dimensions. `dtype` is NumPy's name for the type of its values.
pub fn header(dtype: &str, shape: &[usize]) -> Vec<u8> {
    const VERSION: [u8; 2] = [1, 0];
    let shape: Vec<_> = shape.iter().map(usize::to_string).collect();
    let mut text =
        format!("{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({}), }}", shape.join(", "));
    // The text is padded with spaces and ends in a newline, so that the values begin at an aligned offset.
    let text_offset = MAGIC.len() + VERSION.len() + size_of::<u16>();
    while !(text_offset + text.len() + 1).is_multiple_of(ALIGNMENT) {
        text.push(' ');
    }
    text.push('\n');
    [MAGIC, &VERSION, &(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()
}

/// The shape and the values of a uint16 array. An error completes the sentence "FILE …".
pub fn read_uint16(file: &[u8]) -> Result<(Vec<usize>, Vec<u16>), String> {
    let (text, data) = split(file).ok_or("is not a .npy file, or is cut short")?;
    let text: String = String::from_utf8_lossy(text).replace('"', "'").split_whitespace().collect();
    if !text.contains(&format!("'descr':'{UINT16}'")) || !text.contains("'fortran_order':False") {
        return Err("does not hold little-endian uint16 values in C order".into());
    }
    let shape = parse_shape(&text).ok_or("has no shape in its header")?;
    let expected_bytes = shape.iter().try_fold(size_of::<u16>(), |bytes, &size| bytes.checked_mul(size));
    if expected_bytes != Some(data.len()) {
        return Err(format!("has {} bytes of values, which do not make the shape {shape:?}", data.len()));
    }
    Ok((shape, data.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes)).collect()))
}

/// The shape in a header's text, from which all whitespace has been removed.
fn parse_shape(text: &str) -> Option<Vec<usize>> {
    let (_, rest) = text.split_once("'shape':(")?;
    let (sizes, _) = rest.split_once(')')?;
    sizes.split_terminator(',').map(|size| size.parse().ok()).collect()
}

/// Splits a file into its header's text and its data. After the magic string come two bytes of version, and then the
/// text's length: in 16 bits in version 1, and in 32 bits in versions 2 and 3.
fn split(file: &[u8]) -> Option<(&[u8], &[u8])> {
    match file.strip_prefix(MAGIC)? {
        [1, _, a, b, rest @ ..] => rest.split_at_checked(u16::from_le_bytes([*a, *b]).into()),
        [2 | 3, _, a, b, c, d, rest @ ..] => {
            rest.split_at_checked(u32::from_le_bytes([*a, *b, *c, *d]) as usize)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_is_numpy_s_own() {
        let text = "{'descr': '<f4', 'fortran_order': False, 'shape': (96, 320), }";
        assert_eq!(
            header(FLOAT32, &[96, 320]),
            [b"\x93NUMPY\x01\x00v\x00", format!("{text:117}\n").as_bytes()].concat()
        );
    }

    #[test]
    fn only_a_whole_array_of_the_right_type_is_read() {
        let file = [header(UINT16, &[1, 2]), vec![1, 0, 0, 1]].concat();
        assert_eq!(read_uint16(&file), Ok((vec![1, 2], vec![1, 256])));
        assert!((0..file.len()).all(|length| read_uint16(&file[..length]).is_err()));
        assert!(read_uint16(&[header(FLOAT32, &[1, 1]), vec![0; 4]].concat()).is_err());
        assert!(read_uint16(&header(UINT16, &[usize::MAX, 2])).is_err());
    }
}
