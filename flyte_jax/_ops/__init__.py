"""The public functions on flytes: encoding, joining and multiplying."""
